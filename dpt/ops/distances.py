"""Lengths of vectors, angles between them, and points between two points."""

import math

from dpt.ops.arithmetic import maximum, subtract
from dpt.ops.axes import Axes
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.functions import sqrt
from dpt.ops.logic import where
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def norm(x: TensorLike, p: float | str = "fro", axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The `p`-norm of the elements along `axis`, or of all. "fro" is 2."""
    p = 2 if p == "fro" else p
    if isinstance(p, str) or not p > 0:
        raise ValueError(f"norm: p must be positive or 'fro', but is {p!r}.")
    values = as_float(x)
    wide = widened(values)
    if p == math.inf:
        result = wide.abs().max(axis, keepdim)
    else:
        total = ((wide if p == 2 else wide.abs()) ** p).sum(axis, keepdim=keepdim)
        safe = where(total == 0, 1, total)  # the root has no finite gradient at 0
        result = where(total == 0, 0, sqrt(safe) if p == 2 else safe ** (1 / p))
    return convert(result, values.dtype)


def cosine_similarity(x1: TensorLike, x2: TensorLike, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """`eps` is the least that the product of the two lengths counts as."""
    given = as_float(x1)
    x, y = widened(given), widened(as_float(x2))
    cosine = (x * y).sum(axis) / maximum(norm(x, 2, axis) * norm(y, 2, axis), eps)
    return convert(cosine, given.dtype)


@method()
def lerp(x: TensorLike, y: TensorLike, weight: TensorLike) -> Tensor:
    """The point at a share `weight` of the way from `x` to `y`."""
    return subtract(y, x) * weight + x
