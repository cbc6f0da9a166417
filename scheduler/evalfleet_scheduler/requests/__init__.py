"""Generates a grid's requests, and records which requests belong to which item."""
