"""The singular value decomposition."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import derive
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.creation import zeros_like
from dpt.ops.linalg import _swapped, matmul
from dpt.ops.logic import where
from dpt.ops.shapes import unsqueeze
from dpt.tensor.dispatch import apply_all
from dpt.tensor.tensor import Tensor, TensorLike


def _factor_types(x: Typed, full_matrices: bool) -> list[Type]:
    if len(x.shape) < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"shape {list(x.shape)} is not that of matrices with elements")
    *batch, rows, columns = x.shape
    rank = derive("min", rows, columns)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    tails = [(rows, left), (rank,), (right, columns)]
    return [Type((*batch, *tail), x.dtype) for tail in tails]


def _factors(xp: Any, x: Any, full_matrices: bool) -> list[Any]:
    if not x.size:
        return [xp.empty(*kind) for kind in _factor_types(x, full_matrices)]
    # LAPACK would raise, and only on the worker that has that matrix.
    is_finite = xp.isfinite(x).all((-2, -1), keepdims=True)
    wide = xp.where(is_finite, x, 0).astype("float64")  # as NumPy would, but CuPy would not
    factors = xp.linalg.svd(wide, full_matrices=bool(full_matrices))
    u, s, vh = (factor.astype(x.dtype) for factor in factors)
    # Libraries differ in the signs that they choose, and a result must not depend on the device.
    left, right = _signs(xp, u, -2), _signs(xp, vh, -1)
    right[..., : s.shape[-1], 0] = left[..., 0, : s.shape[-1]]
    scale = xp.where(is_finite, 1, np.nan).astype(x.dtype)
    return [u * (left * scale), s * scale[..., 0], vh * (right * scale)]


def _signs(xp: Any, vectors: Any, axis: int) -> Any:
    """That of each vector's largest element."""
    largest = xp.abs(vectors).argmax(axis, keepdims=True)
    return xp.sign(xp.take_along_axis(vectors, largest, axis))


def _pullback(
    gs: Sequence[Tensor | None], factors: Sequence[Tensor], x: Tensor, full_matrices: bool
) -> list[Tensor]:
    if full_matrices and x.dims[-2] != x.dims[-1]:
        raise ValueError(
            f"svd: with full_matrices, matrices that are not square, as in {x.shape}, have no "
            "gradient. Use full_matrices=False."
        )
    (gu, gs_, gvh), (u, s, vh) = gs, factors
    total = zeros_like(x) if gs_ is None else (u * unsqueeze(gs_, -2)) @ vh
    if gu is not None:
        total = total + _through_vectors(gu, u, s, vh)
    if gvh is not None:  # the right vectors are the left ones of the transpose
        total = total + _swapped(_through_vectors(_swapped(gvh), _swapped(vh), s, _swapped(u)))
    return [total]


def _through_vectors(g: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    """The vectors turn among themselves, and if they do not span their space, out of their span."""
    across, down = unsqueeze(s, -2), unsqueeze(s, -1)
    gaps = (across - down) * (across + down)
    within = matmul(u, g, transpose_x=True)
    turns = where(gaps == 0, 0, (within - _swapped(within)) / where(gaps == 0, 1, gaps))
    inner = u @ (turns * across)
    return (inner if u.dims[-2] == u.dims[-1] else inner + (g - u @ within) / across) @ vh


def _batch_cuts(factors: Sequence[Typed], x: Typed, full_matrices: bool) -> Iterator[Cut]:
    for axis in range(len(x.shape) - 2):
        yield Cut((axis,), (axis,) * 3)


SVD = Op(
    "svd",
    _factor_types,
    _factors,
    cuts=_batch_cuts,
    several=True,
    pullback=_pullback,
    waits=True,
    samples=[
        Sample(Draw((5, 3, 2)), full_matrices=False),
        Sample(Draw((2, 3)), full_matrices=False),
        Sample(Draw((2, 2)), full_matrices=True),
    ],
)


def svd(x: TensorLike, full_matrices: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The singular value decomposition of each matrix in the last two axes.

    S falls, and the largest element of each column of U is positive. A matrix that is not finite
    gives NaN.

    Args:
        x: [..., m, n].
        full_matrices: Whether U and VH are square.

    Returns:
        U [..., m, k], S [..., k] and VH [..., k, n], with k = min(m, n) and `x = U @ diag(S) @ VH`.

    Example:
        >>> u, s, vh = dpt.linalg.svd(dpt.to_tensor([[1.0, 0.0], [0.0, 2.0]]))
        >>> s.tolist()
        [2.0, 1.0]
    """
    x = as_float(x)
    u, s, vh = (
        convert(y, x.dtype) for y in apply_all(SVD, widened(x), full_matrices=full_matrices)
    )
    return u, s, vh
