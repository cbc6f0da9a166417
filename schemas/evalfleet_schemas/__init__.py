"""The data models that the other packages exchange, and the exceptions that they raise."""
