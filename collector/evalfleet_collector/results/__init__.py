"""The result of a run, its score tables and its output directory."""
