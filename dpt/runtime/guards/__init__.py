"""Observes the Python values that a trace depends on, and checks them at each call."""
