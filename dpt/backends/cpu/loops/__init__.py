"""Fused loops: their generated C, and the driver that runs them and every other native call."""
