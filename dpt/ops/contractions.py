"""Products of tensors that are written with `matmul` or with broadcasting."""

from collections.abc import Sequence
from typing import Any

from dpt.ir.dims import broadcast_shapes, product, same_shape
from dpt.ops.arithmetic import multiply
from dpt.ops.axes import listed, one_axis
from dpt.ops.casting import promote
from dpt.ops.linalg import matmul
from dpt.ops.rearranging import as_lines
from dpt.ops.reordering import roll
from dpt.ops.shapes import reshape_exactly
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method

_FIRST_OF_SIZE_THREE = 9  # Paddle's default for `cross`


@method()
def addmm(
    input: TensorLike, x: TensorLike, y: TensorLike, beta: float = 1.0, alpha: float = 1.0
) -> Tensor:
    """`beta * input + alpha * (x @ y)`, for matrices `x` and `y`."""
    return multiply(input, beta) + matmul(x, y) * alpha


@method()
def mv(x: TensorLike, vec: TensorLike) -> Tensor:
    """The product of a matrix `[m, n]` and a vector `[n]`."""
    x, vec = as_tensor(x), as_tensor(vec)
    if (x.ndim, vec.ndim) != (2, 1):
        raise ValueError(f"mv takes a matrix and a vector, not {x.shape} and {vec.shape}.")
    return matmul(x, vec)


@method()
def inner(x: TensorLike, y: TensorLike) -> Tensor:
    """The inner product of each vector along the last axis of `x` with each of `y`."""
    x, y = as_tensor(x), as_tensor(y)
    return tensordot(x, y, [[-1], [-1]]) if x.ndim and y.ndim else x * y


@method()
def tensordot(x: TensorLike, y: TensorLike, axes: int | Sequence[Any] = 2) -> Tensor:
    """The sum of products over pairs of axes. The other axes of `x`, and then of `y`, remain.

    Args:
        x: Any tensor.
        y: Any tensor.
        axes: A number n, for the last n axes of `x` and the first n of `y`; a list of axes that
            both have; or a list for `x` and a list for `y`.
    """
    x, y = as_tensor(x), as_tensor(y)
    if isinstance(axes, int):
        pairs: list[Any] = [range(-axes, 0), range(axes)]
    else:
        pairs = listed(axes) if any(isinstance(a, Sequence) for a in axes) else [axes]
    own, other = ([one_axis(a, v.ndim) for a in pairs[i]] for i, v in [(0, x), (-1, y)])
    sizes = tuple(x.dims[a] for a in own), tuple(y.dims[a] for a in other)
    if len(pairs) > 2 or not same_shape(*sizes) or (isinstance(axes, int) and axes < 0):
        raise ValueError(f"tensordot: axes {axes} do not pair equal sizes of {x.shape}, {y.shape}.")
    left, right = as_lines(x, own), as_lines(y, other)
    rows = reshape_exactly(right, (product(right.dims[:-1]), right.dims[-1]))
    return reshape_exactly(matmul(left, rows, transpose_y=True), left.dims[:-1] + right.dims[:-1])


@method()
def kron(x: TensorLike, y: TensorLike) -> Tensor:
    """The Kronecker product: a block for each element of `x`, which is that element times `y`."""
    x, y = promote(x, y)
    outer, block = ((1,) * (max(x.ndim, y.ndim) - v.ndim) + v.dims for v in (x, y))
    x = reshape_exactly(x, tuple(size for dim in outer for size in (dim, 1)))
    y = reshape_exactly(y, tuple(size for dim in block for size in (1, dim)))
    return reshape_exactly(x * y, tuple(a * b for a, b in zip(outer, block, strict=True)))


@method()
def cross(x: TensorLike, y: TensorLike, axis: int | None = _FIRST_OF_SIZE_THREE) -> Tensor:
    """The cross products of the vectors along `axis`, by default the first one of size 3."""
    x, y = promote(x, y)
    dims = broadcast_shapes(x.dims, y.dims)
    if axis is None or axis == _FIRST_OF_SIZE_THREE:
        axis = dims.index(3) if 3 in dims else 0
    axis = one_axis(axis, len(dims)) - len(dims)
    if x.ndim != y.ndim or x.dims[axis] != 3 or y.dims[axis] != 3:
        raise ValueError(f"cross needs an axis of size 3 in both {x.shape} and {y.shape}.")
    return roll(x * roll(y, -1, axis) - roll(x, -1, axis) * y, -1, axis)
