"""Linear algebra."""

from dpt.ops.linalg import matmul
from dpt.ops.svd import svd

__all__ = ["matmul", "svd"]
