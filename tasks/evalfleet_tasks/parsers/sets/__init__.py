"""Parsers of replies whose answer is a set of labels or options."""
