"""Backends that turn a request into a response: HTTP APIs, local models and baselines."""
