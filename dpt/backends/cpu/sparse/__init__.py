"""Kernels for embedding bags and sparse gradients."""
