"""Kernels for ops that work along one axis."""
