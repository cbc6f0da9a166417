"""Scores, statistics, reports and output files, computed from stored responses."""
