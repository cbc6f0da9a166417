"""Score matrices, paired and sequential tests, and the ranking of cells."""
