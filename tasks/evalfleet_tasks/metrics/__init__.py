"""Metrics, and the estimates from which their confidence intervals follow."""
