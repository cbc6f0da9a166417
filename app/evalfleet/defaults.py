"""Constants that the command line and the runner share. This module imports nothing."""

DEFAULT_OUTAGE_TIMEOUT = 300.0  # seconds; the default of --patience
# Requests allocate many objects and few reference cycles, so garbage collection can be rare.
GC_THRESHOLDS = 50_000, 20, 100
