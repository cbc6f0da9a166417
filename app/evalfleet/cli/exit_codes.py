"""The exit statuses of the command line."""

EXIT_COMPLETE = 0
EXIT_GATE_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INCOMPLETE = 3
EXIT_INCONCLUSIVE = 4
EXIT_CRASHED = 70  # EX_SOFTWARE; Python's default of 1 would look like a failed gate
