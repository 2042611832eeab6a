"""Kernels for interpolation."""
