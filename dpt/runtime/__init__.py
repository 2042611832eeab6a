"""Runs steps: traces functions, binds plans to memory, and keeps the workers in agreement."""
