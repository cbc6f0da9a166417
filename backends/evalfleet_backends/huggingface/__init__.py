"""The backend for Hugging Face models that run in the worker's process."""
