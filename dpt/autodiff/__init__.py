"""Reverse-mode differentiation, the same for eager tensors, traces and static programs."""
