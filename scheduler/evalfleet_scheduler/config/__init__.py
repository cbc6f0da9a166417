"""Loads the experiment file, applies overrides and resolves models and prices."""
