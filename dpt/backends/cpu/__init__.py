"""The CPU: generated C loops and BLAS, run from a flat list of prepared calls."""
