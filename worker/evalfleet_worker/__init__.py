"""Dequeues requests, sends them within the rate and spend limits, and stores the responses."""
