"""Matrix products."""

from collections.abc import Iterator

from dpt.ir.dims import broadcast_shapes, may_equal, product
from dpt.ir.op import Cut, Draw, Linear, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ops.casting import promote
from dpt.ops.shapes import broadcast_to, reshape_exactly, transpose, unsqueeze
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike, method


def _product_type(x: Typed, y: Typed) -> Type:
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


MATMUL: Op = Op(
    "matmul",
    _product_type,
    lambda xp, x, y: xp.matmul(x, y),
    [
        lambda g, z, x, y: apply(MATMUL, g, _swapped(y)),
        lambda g, z, x, y: apply(MATMUL, _swapped(x), g),
    ],
    _product_cuts,
    Linear.IN_EACH,
    samples=[Sample(Draw((5, 4)), Draw((4, 3))), Sample(Draw((2, 5, 4)), Draw((2, 4, 3)))],
)


@method("__matmul__", reflected="__rmatmul__")
def matmul(
    x: TensorLike, y: TensorLike, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    """As NumPy's: leading axes broadcast, and a vector is a row or a column as needed."""
    x, y = promote(x, y, at_least="i")
    x = _swapped(x) if transpose_x and x.ndim > 1 else x
    y = _swapped(y) if transpose_y and y.ndim > 1 else y
    if not x.ndim or not y.ndim or not may_equal(x.dims[-1], y.dims[-min(y.ndim, 2)]):
        raise ValueError(f"matmul: shapes {x.shape} and {y.shape} cannot be multiplied")
    columns = y.dims[-1:] if y.ndim > 1 else ()
    y = y if columns else unsqueeze(y, 1)
    if y.ndim == 2:  # one tall product is faster than a batch of them
        z = apply(MATMUL, reshape_exactly(x, (product(x.dims[:-1]), x.dims[-1])), y)
        return reshape_exactly(z, (*x.dims[:-1], *columns))
    rows = x.dims[-2:-1]
    x = x if rows else unsqueeze(x, 0)
    batch = broadcast_shapes(x.dims[:-2], y.dims[:-2])
    x, y = (m if m.dims[:-2] == batch else broadcast_to(m, batch + m.dims[-2:]) for m in (x, y))
    return reshape_exactly(apply(MATMUL, x, y), (*batch, *rows, *columns))


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias
