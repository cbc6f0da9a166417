"""Expands an experiment into cells and trials."""
