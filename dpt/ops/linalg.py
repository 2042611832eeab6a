"""Matrix products."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dpt.ir.dims import broadcast_shapes, may_equal, product, same_shape
from dpt.ir.kinds import is_half
from dpt.ir.op import Cut, Draw, DType, Linear, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ops.casting import convert, promote, widened
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly, transpose, unsqueeze
from dpt.ops.summation import deep_product, total_type
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor, TensorLike, method

_DEEPER_THAN_A_LAYER = 2**15  # whose products are too costly to export in float64


def _product_type(x: Typed, y: Typed) -> Type:
    if x.dtype != y.dtype or not 2 <= len(x.shape) == len(y.shape):
        raise ValueError(f"{describe(x)} and {describe(y)} are not matrices of one kind")
    paired = zip((*x.shape[:-2], x.shape[-1]), y.shape[:-1], strict=True)
    if not all(may_equal(*pair) for pair in paired):
        raise ValueError(f"shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied")
    return Type((*x.shape[:-1], y.shape[-1]), x.dtype)


def _product_cuts(z: Typed, x: Typed, y: Typed) -> Iterator[Cut]:
    *batch_axes, rows, columns = range(len(z.shape))
    for axis in batch_axes:
        yield Cut((axis, axis), axis)
    yield Cut((rows, None), rows)
    yield Cut((None, columns), columns)
    yield Cut((columns, rows), PARTIAL)


def _onnx_product(graph: Any, z: Typed, x: Typed, y: Typed) -> Any:
    depth = x.shape[-1]
    is_deep = isinstance(depth, int) and depth > _DEEPER_THAN_A_LAYER
    dtype = total_type(z.dtype, depth) if is_deep else z.dtype
    total = graph("MatMul", *(m if m.dtype == dtype else graph.cast(m, dtype) for m in (x, y)))
    return total if dtype == z.dtype else graph.cast(total, z.dtype)


MATMUL: Op = Op(
    "matmul",
    _product_type,
    deep_product,
    [
        lambda g, z, x, y: apply(MATMUL, g, _swapped(y)),
        lambda g, z, x, y: apply(MATMUL, _swapped(x), g),
    ],
    _product_cuts,
    Linear.IN_EACH,
    onnx=_onnx_product,
    samples=[Sample(Draw((5, 4)), Draw((4, 3))), Sample(Draw((2, 5, 4)), Draw((2, 4, 3)))],
)


def _mixed_gradient(left: Tensor, right: Tensor, half: DType, dtype: DType) -> Tensor:
    return convert(_product(left, right, half), dtype)


# Its gradients have the types that the operands had before they were rounded. A float32 weight's
# is thus summed over the workers in float32.
MIXED_MATMUL: Op = Op(
    "mixed_matmul",
    lambda x, y, sources: Type(_product_type(x, y).shape, np.promote_types(x.dtype, "f4")),
    lambda xp, x, y, sources: deep_product(xp, x, y),
    [
        lambda g, z, x, y, sources: _mixed_gradient(g, _swapped(y), x.dtype, sources[0]),
        lambda g, z, x, y, sources: _mixed_gradient(_swapped(x), g, x.dtype, sources[1]),
    ],
    lambda z, x, y, sources: _product_cuts(z, x, y),
    onnx=lambda graph, z, x, y, sources: _onnx_product(graph, z, x, y),
    samples=[Sample(Draw((5, 4)), Draw((4, 3)), sources=(dtypes.float64, dtypes.float64))],
)
PRODUCTS = (MATMUL, MIXED_MATMUL)


def _add_product(xp: Any, total: Any, x: Any, y: Any) -> Any:
    total += deep_product(xp, x, y)
    return total


ADD_PRODUCT = Op(
    "add_product",
    lambda total, x, y: _product_type(x, y),
    _add_product,
    updates=True,
    samples=[Sample(Draw((5, 3)), Draw((5, 4)), Draw((4, 3)))],
)
"""`total + x @ y`, for the compiler alone."""
AFFINE = Op(
    "affine",
    lambda x, y, addend: _product_type(x, y),
    lambda xp, x, y, addend: deep_product(xp, x, y) + addend,
    samples=[Sample(Draw((5, 4)), Draw((4, 3)), Draw((3,)))],
)
"""`x @ y + addend`, for the compiler alone. The addend is a row or a matrix, and is kept."""


def _product(x: Tensor, y: Tensor, half: DType | None) -> Tensor:
    """With `half`, of operands rounded to it, added up and returned in float32."""
    if half is None:
        return apply(MATMUL, x, y)
    return apply(MIXED_MATMUL, convert(x, half), convert(y, half), sources=(x.dtype, y.dtype))


@method("__matmul__", reflected="__rmatmul__")
def matmul(
    x: TensorLike, y: TensorLike, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    """The matrix product `x @ y`.

    As in NumPy, leading axes broadcast, and a vector is a row or a column as needed.

    Args:
        x: [..., m, k].
        y: [..., k, n]. The result is [..., m, n].
        transpose_x: Whether to swap the last two axes of `x` first.
        transpose_y: The same for `y`.

    Example:
        >>> dpt.matmul(dpt.ones([8, 2, 3]), dpt.ones([3, 5])).shape
        [8, 2, 5]
    """
    x, y, half = factors_of(x, y)
    x = _swapped(x) if transpose_x and x.ndim > 1 else x
    y = _swapped(y) if transpose_y and y.ndim > 1 else y
    z = _broadcast_product(x, y, half)
    return convert(z, half or z.dtype)


@method()
def mm(input: TensorLike, mat2: TensorLike) -> Tensor:
    """The matrix product of `input`, [m, k], and `mat2`, [k, n]. See `matmul`."""
    return matmul(input, mat2)


@method()
def bmm(x: TensorLike, y: TensorLike) -> Tensor:
    """The products of two batches of matrices, [b, m, k] and [b, k, n], with no broadcasting."""
    x, y = as_tensor(x), as_tensor(y)
    if (x.ndim, y.ndim) != (3, 3) or not may_equal(x.dims[0], y.dims[0]):
        raise ValueError(f"bmm takes shapes [b, m, k] and [b, k, n], not {x.shape} and {y.shape}.")
    return matmul(x, y)


@method()
def dot(x: TensorLike, y: TensorLike) -> Tensor:
    """The inner product of two vectors, or of each pair of rows of two matrices."""
    x, y = promote(x, y, at_least="i")
    if x.ndim not in (1, 2) or not same_shape(x.dims, y.dims):
        raise ValueError(
            f"dot takes vectors or matrices of one shape, not {x.shape} and {y.shape}. For a "
            "matrix product, use matmul."
        )
    products = widened(x) * widened(y) if is_half(x.dtype) else x * y
    return convert(products.sum(-1), x.dtype)


@method()
def outer(x: TensorLike, y: TensorLike) -> Tensor:
    """The matrix of all products `x[i] * y[j]`, with both tensors flattened first."""
    return unsqueeze(flatten(x), 1) * flatten(y)


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """An affine map of the last axis: `x @ weight + bias`.

    Args:
        x: [..., in_features]. The result is [..., out_features].
        weight: [in_features, out_features], which is the transpose of PyTorch's.
        bias: [out_features].

    Example:
        >>> F.linear(dpt.ones([1, 3]), dpt.ones([3, 2]), dpt.to_tensor([0.0, 1.0])).tolist()
        [[3.0, 4.0]]
    """
    x, weight, half = factors_of(x, weight)
    z = _broadcast_product(x, weight, half)
    z = z if bias is None else z + bias
    return convert(z, half or z.dtype)


def factors_of(x: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor, DType | None]:
    """The operands, and the type that `auto_cast` rounds them to. It leaves float64 alone."""
    if mode.precision:
        x, y = as_tensor(x), as_tensor(y)
        if _is_rounded(x) and _is_rounded(y):
            return x, y, mode.precision
    x, y = promote(x, y, at_least="i")
    return x, y, mode.precision if _is_rounded(x) else None


def _is_rounded(x: Tensor) -> bool:
    return is_half(x.dtype) or x.dtype == dtypes.float32


def _broadcast_product(x: Tensor, y: Tensor, half: DType | None) -> Tensor:
    if not x.ndim or not y.ndim or not may_equal(x.dims[-1], y.dims[-min(y.ndim, 2)]):
        raise ValueError(f"matmul: shapes {x.shape} and {y.shape} cannot be multiplied")
    columns = y.dims[-1:] if y.ndim > 1 else ()
    y = y if columns else unsqueeze(y, 1)
    if y.ndim == 2:  # one tall product is faster than a batch of them
        z = _product(reshape_exactly(x, (product(x.dims[:-1]), x.dims[-1])), y, half)
        return reshape_exactly(z, (*x.dims[:-1], *columns))
    rows = x.dims[-2:-1]
    x = x if rows else unsqueeze(x, 0)
    batch = broadcast_shapes(x.dims[:-2], y.dims[:-2])
    x, y = (m if m.dims[:-2] == batch else broadcast_to(m, batch + m.dims[-2:]) for m in (x, y))
    return reshape_exactly(_product(x, y, half), (*batch, *rows, *columns))


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.ndim - 2), -1, -2])
