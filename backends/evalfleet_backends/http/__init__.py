"""The backend for HTTP APIs: providers, credentials, wire formats and error handling."""
