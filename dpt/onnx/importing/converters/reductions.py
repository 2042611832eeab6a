"""Operators that reduce, accumulate or order along axes."""

import math
from collections.abc import Callable
from typing import Any

import dpt
from dpt import Tensor
from dpt.ir.dims import with_dim
from dpt.ir.kinds import is_float
from dpt.nn import functional as F
from dpt.onnx.importing.converters.elementwise import cast, divide
from dpt.onnx.importing.converters.shapes import flatten, window
from dpt.onnx.importing.converters.table import Context, Known, converts, option
from dpt.onnx.importing.values import fixed, one
from dpt.ops.axes import one_axis, some_axes
from dpt.ops.casting import widened


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return dpt.sum(x, axes, keepdim=True)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if is_float(x.dtype):
        return dpt.mean(x, axes, keepdim=True)
    return divide(_sum(x, axes), _sum(dpt.ones_like(x), axes))


def _extreme(x: Tensor, axes: list[int], is_largest: bool) -> Tensor:
    if x.dtype == bool:
        return (dpt.any if is_largest else dpt.all)(x, axes, keepdim=True)
    if all(x.dims[axis] != 0 for axis in axes):
        return (dpt.amax if is_largest else dpt.amin)(x, axes, keepdim=True)
    ends = (-math.inf, math.inf) if is_float(x.dtype) else _integer_range(x)
    return dpt.full_like(_sum(x, axes), ends[not is_largest], x.dtype)


def _integer_range(x: Tensor) -> tuple[int, int]:
    return dpt.iinfo(x.dtype).min, dpt.iinfo(x.dtype).max


def _log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    is_empty = any(x.dims[axis] == 0 for axis in axes)
    return _sum(x, axes).log() if is_empty else dpt.logsumexp(x, axes, keepdim=True)


def _length(x: Tensor, axes: list[int]) -> Tensor:
    """Its gradient at 0 is 0."""
    squares = _sum(x * x, axes)
    return dpt.where(squares == 0, 0, dpt.where(squares == 0, 1, squares).sqrt())


def _reducing(reduce: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def converter(
        x: Tensor, axes: Known = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if x.ndim == 0 or (noop_with_empty_axes and not axes):
            return cast(reduce(x.unsqueeze(-1), [x.ndim]).squeeze(-1), to=x.dtype)
        chosen = list(some_axes(axes, x.ndim))
        y = cast(reduce(x, chosen), to=x.dtype)
        return y if keepdims else y.squeeze(chosen)

    return converter


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: dpt.prod(x, axes, keepdim=True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, is_largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, is_largest=False),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": _length,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceLogSum": lambda x, axes: _sum(x, axes).log(),
    "ReduceLogSumExp": _log_sum_exp,
}
for _op, _reduce in _REDUCTIONS.items():
    converts(_op)(_reducing(_reduce))


@converts("LpNormalization")
def normalize(x: Tensor, *, axis: int, p: int) -> Tensor:
    length = option("p", p, {1: _REDUCTIONS["ReduceL1"], 2: _length})(x, [axis])
    return x / dpt.where(length == 0, 1, length)


def _finding(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def converter(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if not select_last_index:
            return find(x, axis, bool(keepdims))
        return -find(dpt.flip(x, axis), axis, bool(keepdims)) + (x.dims[axis] - 1)

    return converter


converts("ArgMax")(_finding(dpt.argmax))
converts("ArgMin")(_finding(dpt.argmin))


@converts("TopK")
def top(x: Tensor, k: Known, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    return tuple(dpt.topk(x, fixed(one(k), "k"), axis, bool(largest)))


def _accumulating(accumulate: Callable[..., Tensor], start: int) -> Callable[..., Tensor]:
    def converter(x: Tensor, axis: Known, *, exclusive: int, reverse: int) -> Tensor:
        axis = one_axis(one(axis), x.ndim)
        y = dpt.flip(x, axis) if reverse else x
        if exclusive:
            first = dpt.full(with_dim(x.dims, axis, 1), start, x.dtype)
            y = window(dpt.concat([first, y], axis), axis, 0, -1)
        y = cast(accumulate(y, axis), to=x.dtype)
        return dpt.flip(y, axis) if reverse else y

    return converter


converts("CumSum")(_accumulating(dpt.cumsum, 0))
converts("CumProd")(_accumulating(dpt.cumprod, 1))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = dpt.arange(x.dims[axis]).reshape([-1] + [1] * (x.ndim - 1 - axis))
    return (places == dpt.argmax(x, axis, keepdim=True)).astype(x.dtype)


def _softmax(x: Tensor, axis: int) -> Tensor:
    if x.dtype != "float16":
        return F.softmax(x, axis)
    powers = (x - x.detach().max(axis, keepdim=True)).exp()  # rounded, as the standard defines it
    return cast(powers / powers.sum(axis, "float32", keepdim=True).astype(x.dtype), to=x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The sum leaves out one 1, which keeps the digits of a result that is close to 0."""
    shifted = widened(x) - x.detach().max(axis, keepdim=True)
    is_top = shifted == 0
    terms = dpt.where(is_top, shifted.expm1(), shifted.exp())
    rest = terms.sum(axis, keepdim=True) + (is_top.sum(axis, keepdim=True) - 1)
    return cast(shifted - rest.log1p(), to=x.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def converter(x: Tensor, *, axis: int, context: Context) -> Any:
        """Before opset 13, all the axes from `axis` on count as one."""
        axis = one_axis(axis, x.ndim)
        if context.opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        return function(flatten(x, axis=axis), 1).reshape(x.dims)

    return converter


converts("Softmax")(_along_axis(_softmax))
converts("LogSoftmax")(_along_axis(_log_softmax))
converts("Hardmax")(_along_axis(_hardmax))
