"""Equivalence of mathematical expressions, decided in a resource-limited subprocess."""
