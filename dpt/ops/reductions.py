"""Ops that combine the elements along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.dims import Shape, product, with_dim
from dpt.ir.kinds import is_float, is_half
from dpt.ir.op import Draw, DType, Linear, Op, Sample, Type, Typed
from dpt.ops.arithmetic import ADD, MAXIMUM, MINIMUM
from dpt.ops.axes import Axes, one_axis, some_axes
from dpt.ops.casting import as_float, as_precise, coerce, convert, detach, widened
from dpt.ops.creation import size_of
from dpt.ops.families import cuts_across, reduction
from dpt.ops.functions import exp, log
from dpt.ops.logic import isfinite, where
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly
from dpt.ops.summation import total_type, tree_sum
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _to_extremes(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return where(x == y, g, 0)


def _onnx_sum(graph: Any, y: Typed, x: Typed, axes: tuple[int, ...]) -> Any:
    def floats(terms: Any, dtype: DType) -> Any:
        return graph("ReduceSum", terms, graph.sizes(axes), noop_with_empty_axes=1)

    if is_float(x.dtype):
        return graph.summed(x, x.dtype, product(x.shape[axis] for axis in axes), floats)
    total, shape = x, x.shape
    for axis in axes:  # ONNX Runtime's ReduceSum would take integers through float64
        shape = with_dim(shape, axis, 1)
        from_zero = graph("Concat", graph.full(shape, 0, x.dtype), total, axis=axis)
        total = graph.slice(graph("CumSum", from_zero, np.int64(axis)), axis, -1, 2**63 - 1)
    return total


def _onnx_running_sum(graph: Any, y: Typed, x: Typed, axis: int, reverse: bool) -> Any:
    def form(terms: Any, dtype: DType) -> Any:
        return graph("CumSum", terms, np.int64(axis), reverse=int(reverse))

    return graph.summed(x, x.dtype, x.shape[axis], form)


def _onnx_unless_nan(graph: Any, x: Typed, axes: tuple[int, ...], found: Any, if_nan: Any) -> Any:
    """ONNX leaves it open whether an extreme passes over a NaN. A sum of sizes does not."""
    sizes = graph("ReduceSum", graph("Abs", x), graph.sizes(axes))
    return graph("Where", graph("IsNaN", sizes), if_nan, found)


def _onnx_extreme(kind: str) -> Callable[..., Any]:
    def form(graph: Any, y: Typed, x: Typed, axes: tuple[int, ...]) -> Any:
        found = graph(kind, x, axes=axes) if axes else x
        if not (axes and is_float(x.dtype)):
            return found
        return _onnx_unless_nan(graph, x, axes, found, x.dtype.type(np.nan))

    return form


def _position_of(name: str, onnx: str) -> Op:
    def form(graph: Any, y: Typed, x: Typed, axis: int) -> Any:
        found = graph(onnx, x, axis=axis)
        if not is_float(x.dtype):
            return found
        first_nan = graph("ArgMax", graph.cast(graph("IsNaN", x), "int32"), axis=axis)
        return _onnx_unless_nan(graph, x, (axis,), found, first_nan)

    def infer(x: Typed, axis: int) -> Type:
        if x.shape[axis] == 0:
            raise ValueError(f"shape {list(x.shape)} has no elements on axis {axis}")
        return Type(with_dim(x.shape, axis, 1), dtypes.int64)

    return Op(
        name,
        infer,
        lambda xp, x, axis: getattr(xp, name)(x, axis, keepdims=True),
        cuts=cuts_across,
        onnx=form,
        samples=[Sample(Draw((5, 3)), axis=axis) for axis in (0, 1)],
    )


def _running_sum(xp: Any, x: Any, axis: int, reverse: bool) -> Any:
    if reverse:
        return xp.flip(_running_sum(xp, xp.flip(x, axis), axis, False), axis)
    return x.cumsum(axis, total_type(x.dtype, x.shape[axis])).astype(x.dtype, copy=False)


SUM = reduction(
    "sum",
    ADD,
    lambda dtype: 0,
    lambda g, y, x, axes: broadcast_to(g, x.dims),
    additive=True,
    kernel=tree_sum,
    onnx=_onnx_sum,
)
MAX = reduction(
    "max", MAXIMUM, lambda dtype: _limits(dtype)[0], _to_extremes, onnx=_onnx_extreme("ReduceMax")
)
MIN = reduction(
    "min", MINIMUM, lambda dtype: _limits(dtype)[1], _to_extremes, onnx=_onnx_extreme("ReduceMin")
)
ARGMAX = _position_of("argmax", "ArgMax")
ARGMIN = _position_of("argmin", "ArgMin")
CUMSUM: Op = Op(
    "cumsum",
    lambda x, axis, reverse: Type(x.shape, x.dtype),
    _running_sum,
    [lambda g, y, x, axis, reverse: apply(CUMSUM, g, axis=axis, reverse=not reverse)],
    cuts_across,
    Linear.JOINTLY,
    onnx=_onnx_running_sum,
    samples=[Sample(Draw((5, 3)), axis=axis, reverse=bool(axis)) for axis in (0, 1)],
)


@method()
def sum(
    x: TensorLike, axis: Axes = None, dtype: DTypeLike | None = None, keepdim: bool = False
) -> Tensor:
    """The sum of the elements along `axis`, or of all.

    Args:
        x: Of any shape.
        axis: An axis or a list of them. By default, all.
        dtype: The result's type. By default booleans and integers give int64.
        keepdim: Whether the reduced axes stay, with size 1.

    Example:
        >>> dpt.sum(dpt.to_tensor([[1, 2], [3, 4]]), axis=1).tolist()
        [3, 7]
    """
    return _summed(x, dtype, lambda wide: _reduce(SUM, wide, axis, keepdim))


@method()
def cumsum(x: TensorLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running sums along `axis`; with no axis, of the flattened tensor.

    Example:
        >>> dpt.cumsum(dpt.to_tensor([1, 2, 3])).tolist()
        [1, 3, 6]
    """
    x = as_tensor(x)
    line = flatten(x) if axis is None or not x.ndim else x
    along = one_axis(axis or 0, line.ndim)
    if dtype is None and x.dtype == dtypes.int32:  # Paddle widens it in `sum` only
        dtype = x.dtype
    result = _summed(line, dtype, lambda wide: apply(CUMSUM, wide, axis=along, reverse=False))
    return result if axis is None else reshape_exactly(result, x.dims)


@method()
def mean(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The mean of the elements along `axis`, or of all. In a step, that is over the whole batch.

    Args:
        x: Of any shape.
        axis: An axis or a list of them. By default, all.
        keepdim: Whether the reduced axes stay, with size 1.

    Example:
        >>> dpt.mean(dpt.to_tensor([[1.0, 2.0], [3.0, 4.0]]), axis=0, keepdim=True).tolist()
        [[2.0, 3.0]]
    """
    x = as_float(x)
    return _summed(x, None, lambda wide: sum(wide, axis, keepdim=keepdim) / count_along(x, axis))


@method()
def max(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The largest element along `axis`, or of all. For its position, use `argmax`.

    Every element that ties for the largest gets the whole gradient.

    Args:
        x: Of any shape.
        axis: An axis or a list of them. By default, all.
        keepdim: Whether the reduced axes stay, with size 1.

    Example:
        >>> dpt.max(dpt.to_tensor([[1, 5], [3, 2]]), axis=1).tolist()
        [5, 3]
    """
    return _reduce(MAX, _not_empty("max", x, axis), axis, keepdim)


@method()
def min(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """The smallest element along `axis`, or of all. It is otherwise like `max`."""
    return _reduce(MIN, _not_empty("min", x, axis), axis, keepdim)


@method()
def argmax(
    x: TensorLike, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64"
) -> Tensor:
    """The first position of the largest element along `axis`, or in the flattened tensor.

    With `keepdim` the axis stays, with size 1. `dtype` is the integer type of the result.

    Example:
        >>> dpt.argmax(dpt.to_tensor([[1, 5], [3, 3]]), axis=1).tolist()
        [1, 0]
    """
    return _locate(ARGMAX, x, axis, keepdim, dtype)


@method()
def argmin(
    x: TensorLike, axis: int | None = None, keepdim: bool = False, dtype: DTypeLike = "int64"
) -> Tensor:
    """The first position of the smallest element. Its arguments are those of `argmax`."""
    return _locate(ARGMIN, x, axis, keepdim, dtype)


@method()
def any(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether any element along `axis`, or any at all, is true or not 0."""
    return sum(as_tensor(x) != 0, axis, keepdim=keepdim) > 0


@method()
def all(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """Whether every element along `axis`, or every one, is true or not 0."""
    return sum(as_tensor(x) == 0, axis, keepdim=keepdim) == 0


@method()
def logsumexp(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis` or over all elements, without overflow."""
    x = as_float(as_precise(x))
    largest = largest_of(detach(x), axis)
    shift = where(isfinite(largest), largest, 0)
    result = convert(log(sum(exp(widened(x) - shift), axis, keepdim=True)) + shift, x.dtype)
    return result if keepdim else without_axes(result, some_axes(axis, x.ndim))


# These would call a tensor's own methods, whose arguments and defaults are not NumPy's.
_CALL_METHODS = {
    *(np.sum, np.mean, np.var, np.std, np.any, np.all),
    *(np.max, np.amax, np.min, np.amin, np.prod, np.cumprod, np.nonzero, np.take),
    *(np.squeeze, np.flip, np.transpose, np.moveaxis, np.rollaxis),
}


@method()
def __array_function__(x: Tensor, function: Any, types: Any, given: Any, named: Any) -> Any:
    """NumPy's functions treat a tensor as the array of its elements."""
    if function in _CALL_METHODS:
        given = (*map(np.asarray, given[:1]), *given[1:])
        named = {
            key: np.asarray(item) if key in ("a", "m") else item for key, item in named.items()
        }
    return np.empty(0).__array_function__(function, (np.ndarray,), given, named)


@method()
def _sum_to(x: Tensor, dims: Shape) -> Tensor:
    """Undo a broadcast from `dims`."""
    added = x.ndim - len(dims)
    axes = tuple(a for a in range(x.ndim) if a < added or dims[a - added] == 1 != x.dims[a])
    if axes and is_half(x.dtype):  # a GPU's loops, and the workers, would add in half precision
        return convert(widened(x)._sum_to(dims), x.dtype)
    return reshape_exactly(apply(SUM, x, axes=axes) if axes else x, dims)


def _summed(x: TensorLike, dtype: DTypeLike | None, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """`compute`, in a type wide enough that the workers' partial sums lose nothing."""
    x = as_precise(x) if dtype is None else coerce(x, dtype)
    if not is_float(x.dtype):
        result = compute(convert(x, dtypes.int64))
        return result if dtype is None else convert(result, x.dtype)
    return convert(compute(widened(x)), x.dtype)


def _reduce(op: Op, x: Tensor, axis: Axes, keepdim: bool) -> Tensor:
    axes = some_axes(axis, x.ndim)
    result = apply(op, x, axes=axes)
    return result if keepdim else without_axes(result, axes)


def _locate(op: Op, x: TensorLike, axis: int | None, keepdim: bool, dtype: DTypeLike) -> Tensor:
    x = _not_empty(op.name, x, axis)
    if axis is None or not x.ndim:
        found = reshape_exactly(apply(op, flatten(x), axis=0), (1,) * x.ndim)
    else:
        found = apply(op, x, axis=one_axis(axis, x.ndim))
    return coerce(found if keepdim else without_axes(found, some_axes(axis, x.ndim)), dtype)


def largest_of(x: Tensor, axis: Axes) -> Tensor:
    """With the axes kept. Unlike `max`, it takes an empty one, and gives the type's least value."""
    return _reduce(MAX, x, axis, keepdim=True)


def without_axes(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reshape_exactly(x, tuple(dim for a, dim in enumerate(x.dims) if a not in axes))


def count_along(x: Tensor, axis: Axes) -> Any:
    return size_of(product(x.dims[a] for a in some_axes(axis, x.ndim)))


def _not_empty(name: str, x: TensorLike, axis: Axes) -> Tensor:
    tensor = as_tensor(x)
    tensor._require_elements(name, product(tensor.dims[a] for a in some_axes(axis, tensor.ndim)))
    return tensor
