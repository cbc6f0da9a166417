"""Compiles an experiment's steps into a graph of nodes that is evaluated for each item."""
