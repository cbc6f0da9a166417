"""`evalfleet init`: infers an experiment from a file of labelled data."""
