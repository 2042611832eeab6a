"""Barriers, gathers and checks in C, which leave whatever is unusual to Python."""
