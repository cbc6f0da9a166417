"""Responses, queues, claims and shared state: in SQLite and memory, or in Redis and RQ."""
