"""Saved models: their format, and how they are written, read and checked."""
