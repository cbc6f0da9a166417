"""The Pydantic models of the experiment file."""
