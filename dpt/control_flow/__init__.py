"""Loops that stay loops in a program: how a body is recorded, emitted and differentiated."""
