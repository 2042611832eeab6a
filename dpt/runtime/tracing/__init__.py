"""Runs a step's Python once, to record its program."""
