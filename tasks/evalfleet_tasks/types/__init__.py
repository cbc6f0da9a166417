"""The built-in task types, one per module."""
