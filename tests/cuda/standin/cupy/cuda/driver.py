from cupy._cards import CUDADriverError

__all__ = ["CUDADriverError"]
