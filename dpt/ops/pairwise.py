"""Distances between two tensors, and between each pair of their rows."""

import math

from dpt.ir.dims import may_equal
from dpt.ops.axes import Axes
from dpt.ops.casting import as_double, convert, promote
from dpt.ops.distances import norm
from dpt.ops.limits import finfo
from dpt.ops.linalg import matmul
from dpt.ops.logic import where
from dpt.ops.moments import root
from dpt.ops.shapes import unsqueeze
from dpt.tensor.tensor import Tensor, TensorLike, method

_MOST_ROWS = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": -1,
    "donot_use_mm_for_euclid_dist": math.inf,
}
"""For each `compute_mode`, how many rows may be subtracted pair by pair."""
_ROUNDING = 16 * finfo("float64").eps


@method()
def dist(x: TensorLike, y: TensorLike, p: float = 2) -> Tensor:
    """The `p`-norm of `x - y`. With 0 it counts the differences; with `-inf` it is the least."""
    x, y = promote(x, y, at_least="f")
    return (x - y).abs().min() if p == -math.inf else _length(x - y, p, None)


@method()
def cdist(
    x: TensorLike,
    y: TensorLike,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Tensor:
    """The distance from each row of `x` to each row of `y`. Its gradient at distance 0 is 0.

    Args:
        x: `[..., m, d]`.
        y: `[..., n, d]`. The leading axes broadcast.
        p: The norm, from 0 to infinity.
        compute_mode: When `p=2` is computed by a matrix product in float64, which needs no
            `[m, n, d]` tensor: by default with over 25 rows, with `"use_mm_for_euclid_dist"`
            always, and with `"donot_use_mm_for_euclid_dist"` never.

    Returns:
        `[..., m, n]`.

    Example:
        >>> dpt.cdist(dpt.to_tensor([[0.0, 0.0], [3.0, 4.0]]), dpt.zeros([1, 2])).tolist()
        [[0.0], [5.0]]
    """
    x, y = promote(x, y, at_least="f")
    if compute_mode not in _MOST_ROWS:
        raise ValueError(f"cdist: compute_mode {compute_mode!r} is none of {list(_MOST_ROWS)}.")
    if min(x.ndim, y.ndim) < 2 or not may_equal(x.dims[-1], y.dims[-1]):
        raise ValueError(f"cdist takes [..., m, d] and [..., n, d], not {x.shape} and {y.shape}.")
    rows = max(n if isinstance(n := v.dims[-2], int) else math.inf for v in (x, y))
    if p != 2 or rows <= _MOST_ROWS[compute_mode]:
        return _length(unsqueeze(x, -2) - unsqueeze(y, -3), p, -1)
    left, right = as_double(x), as_double(y)
    scale = (left * left).sum(-1, keepdim=True) + unsqueeze((right * right).sum(-1), -2)
    squares = scale - 2 * matmul(left, right, transpose_y=True)
    return convert(root(where(squares < _ROUNDING * scale, 0, squares)), x.dtype)


def _length(x: Tensor, p: float, axis: Axes) -> Tensor:
    return x.sign().abs().sum(axis) if p == 0 else norm(x, p, axis)
