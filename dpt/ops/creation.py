"""Functions that make tensors from nothing, or from Python and NumPy data."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.dims import Dim, Symbol, product
from dpt.ir.kinds import is_float
from dpt.ir.op import DType, Op, Sample, Type
from dpt.ir.varying import derived
from dpt.ops.axes import ShapeLike, as_shape, takes_list
from dpt.ops.casting import coerce, detach
from dpt.ops.shapes import broadcast_to, reshape_exactly, unsqueeze
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor, constant
from dpt.tensor.foreign import is_foreign
from dpt.tensor.lazy import LazyRows
from dpt.tensor.mode import mode
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Tensor, TensorLike, method

IOTA = Op(
    "iota",
    lambda length: Type((length,), dtypes.int64),
    lambda xp, length: xp.arange(length),
    onnx=lambda graph, y, length: graph("Range", np.int64(0), graph.size(length), np.int64(1)),
    samples=[Sample(length=5)],
)


def to_tensor(data: Any, dtype: DTypeLike | None = None, *, stop_gradient: bool = True) -> Tensor:
    """A tensor with a copy of `data`.

    Args:
        data: A number, nested lists, an array or a tensor.
        dtype: By default an array keeps its type, Python floats take that of `get_default_dtype`,
            and Python integers take int64.
        stop_gradient: False, to have `backward` compute its gradient.

    Example:
        >>> x = dpt.to_tensor([[1.0, 2.0, 3.0]])
        >>> x.shape, x.dtype.name
        ([1, 3], 'float32')
    """
    if is_foreign(data) or (is_ragged(data) and len({sample.shape for sample in data}) > 1):
        data = as_tensor(data)
    if isinstance(data, Tensor):
        own = data.dtype if data._strength or not is_float(data.dtype) else None
        tensor = detach(coerce(data, dtypes.as_dtype(own if dtype is None else dtype)))
    else:
        array = derived(np.asarray, data)
        typed = not is_float(array.dtype) or isinstance(data, np.ndarray | np.generic)
        tensor = constant(array, dtypes.as_dtype(array.dtype if dtype is None and typed else dtype))
    tensor.stop_gradient = stop_gradient
    return tensor


def is_tensor(x: Any) -> bool:
    """Whether `x` is a `Tensor`."""
    return isinstance(x, Tensor)


def size_of(dim: Dim) -> Any:
    """A dimension as an operand: a Python number, or a tensor that acts like one."""
    return as_tensor(dim) if isinstance(dim, Symbol) else dim


@method()
def numel(x: TensorLike) -> Tensor:
    """The number of elements, as an int64 tensor."""
    return to_tensor(size_of(product(as_tensor(x).dims)), dtypes.int64)


def positions(dim: Dim, trailing_axes: int = 0) -> Tensor:
    """0, 1, ..., dim - 1, along an axis that has `trailing_axes` of size 1 after it."""
    if mode.is_lazy and not mode.recorder and isinstance(dim, int):  # and so is what is drawn
        line = Tensor(LazyRows([dim], dtypes.int64, lambda span: np.arange(span.start, span.stop)))
    else:
        line = apply(IOTA, length=dim)
    return reshape_exactly(line, (dim,) + (1,) * trailing_axes)


@takes_list("shape", then_numbers=1)
def full(shape: ShapeLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` whose elements are all `fill_value`, by default as floats.

    Example:
        >>> dpt.full([2], 7, "int64").tolist()
        [7, 7]
    """
    fill = to_tensor(fill_value, dtypes.as_dtype(dtype))
    return broadcast_to(reshape_exactly(fill, ()), as_shape(shape))


@takes_list("shape")
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` that is filled with 0, by default as floats.

    Example:
        >>> dpt.zeros([1, 2]).tolist()
        [[0.0, 0.0]]
    """
    return full(shape, 0, dtype)


@takes_list("shape")
def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` that is filled with 1, by default as floats."""
    return full(shape, 1, dtype)


def full_like(x: TensorLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """`fill_value` in the shape of `x`, and by default in its type."""
    x = as_tensor(x)
    result = full(x.dims, fill_value, x.dtype if dtype is None else dtype)
    if dtype is None:
        result._strength = x._strength
    return result


def zeros_like(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros in the shape of `x`, and by default in its type."""
    return full_like(x, 0, dtype)


@method()
def _zeros_like(x: Tensor) -> Tensor:
    return zeros_like(x)


def ones_like(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Ones in the shape of `x`, and by default in its type."""
    return full_like(x, 1, dtype)


@takes_list("shape")
def empty(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor to be filled later. It holds zeros, so that all workers have the same."""
    return zeros(shape, dtype)


def empty_like(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """An `empty` tensor with the shape of `x`, and its type unless `dtype` is given."""
    return zeros_like(x, dtype)


def arange(
    start: Any = 0, end: Any = None, step: Any = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """The numbers from `start` up to, but not including, `end`, at intervals of `step`.

    One argument is the end. The type is int64 if all are integers, and else the default float.

    Example:
        >>> dpt.arange(3).tolist(), dpt.arange(0, 1, 0.5).tolist()
        ([0, 1, 2], [0.0, 0.5])
    """
    if end is None:
        start, end = 0, start
    start, end, step = (
        n.item() if isinstance(n, Tensor | np.generic | np.ndarray) else n
        for n in (start, end, step)
    )
    if step == 0:
        raise ValueError("arange: step must not be 0.")
    if isinstance(end, Symbol) and (start, step) == (0, 1):
        return coerce(positions(end), dtype or dtypes.int64)
    whole = all(isinstance(number, int) for number in (start, end, step))
    count = max(0, -((start - end) // step) if whole else math.ceil((end - start) / step))
    return _progression(start, step, count, dtypes.as_dtype(dtype or ("int64" if whole else None)))


def linspace(start: float, stop: float, num: int, dtype: DTypeLike | None = None) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, both included."""
    return to_tensor(np.linspace(start, stop, num), dtypes.as_dtype(dtype))


def logspace(
    start: float, stop: float, num: int, base: float = 10.0, dtype: DTypeLike | None = None
) -> Tensor:
    """`num` powers of `base`, whose exponents run evenly from `start` to `stop`."""
    return to_tensor(np.logspace(start, stop, num, base=base), dtypes.as_dtype(dtype))


def eye(num_rows: int, num_columns: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """A matrix with ones on its diagonal and zeros elsewhere. By default it is square."""
    rows, columns = as_shape([num_rows, num_rows if num_columns is None else num_columns])
    return coerce(unsqueeze(positions(rows), 1) == positions(columns), dtypes.as_dtype(dtype))


def _progression(start: float, step: float, count: int, dtype: DType) -> Tensor:
    exact = dtypes.float64 if isinstance(start + step, float) else dtypes.int64
    return coerce(coerce(positions(count), exact) * step + start, dtype)
