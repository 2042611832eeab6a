"""Backends: how the operations of a planned program become calls."""
