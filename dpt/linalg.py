"""Linear algebra."""

from dpt.ops.distances import norm
from dpt.ops.linalg import matmul
from dpt.ops.svd import svd

__all__ = ["matmul", "norm", "svd"]
