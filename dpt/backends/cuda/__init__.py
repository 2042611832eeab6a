"""NVIDIA GPUs, through CuPy. Only `device` and `source` can be imported without it."""
