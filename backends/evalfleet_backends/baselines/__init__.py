"""Classifiers that are trained on the pool, as models of the grid."""
