"""Diagnosis of workers that stall or fail."""
