"""Kernels for composite ops: attention, layer norm and RMS norm."""
