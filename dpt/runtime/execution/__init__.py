"""Compiles a step for one worker, binds it to memory, and runs it."""
