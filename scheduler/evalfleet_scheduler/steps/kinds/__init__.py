"""One module for each step kind, and for each node that a task's settings add."""
