"""Plans and executes an experiment by combining the scheduler, workers and collector."""
