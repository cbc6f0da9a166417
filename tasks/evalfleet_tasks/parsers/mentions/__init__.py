"""Finds the labels, options and numbers that a text mentions."""
