"""Tensors, and the one point at which an op is either run or recorded."""
