"""Dispatches requests to worker queues and batch APIs, and tracks their completion."""
