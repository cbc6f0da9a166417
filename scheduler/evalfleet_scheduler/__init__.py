"""From an experiment and its data to calls, and from calls to the queue."""
