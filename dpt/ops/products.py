"""Products of the elements along axes."""

from typing import Any

from numpy.typing import DTypeLike

from dpt.ir.dims import with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import Draw, Op, Sample, Type, Typed
from dpt.ops.arithmetic import MULTIPLY
from dpt.ops.axes import Axes, one_axis, some_axes
from dpt.ops.casting import as_double, as_precise, coerce, convert, promote
from dpt.ops.creation import ones
from dpt.ops.families import cuts_across, reduction
from dpt.ops.logic import where
from dpt.ops.rearranging import as_lines, reduced_dims
from dpt.ops.reductions import CUMSUM, cumsum, sum
from dpt.ops.shapes import flatten, reshape_exactly
from dpt.ops.slicing import concat, narrow
from dpt.tensor.dispatch import apply
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor, TensorLike, method


def _gradient(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    """The products from each element on, over that element. A zero is left out of them instead."""
    factors = as_double(x)  # in which a product does not underflow before it is divided

    def onward(factors: Tensor) -> Tensor:
        products = as_double(g) * apply(CUMPROD, factors, axis=axis)
        return apply(CUMSUM, products, axis=axis, reverse=True)

    is_zero = x == 0
    zeros_so_far = cumsum(is_zero, axis)
    result = where(is_zero, 0, onward(factors) / where(is_zero, 1, factors))
    # The second zero's gradient is 0, but its own gradient is not.
    for number in (1, 2) if mode.grad_enabled else (1,):
        is_left_out = is_zero & (zeros_so_far == number)
        result = where(is_left_out, onward(where(is_left_out, 1, factors)), result)
    return convert(result, x.dtype)


def _onnx_cumprod(graph: Any, y: Typed, x: Typed, axis: int) -> Any:
    start = graph.full(with_dim(x.shape, axis, 1), 1, x.dtype)
    return graph.accumulate("Mul", start, x, axis)


CUMPROD: Op = Op(
    "cumprod",
    lambda x, axis: Type(x.shape, x.dtype),
    lambda xp, x, axis: x.cumprod(axis).astype(x.dtype, copy=False),
    [_gradient],
    cuts_across,
    onnx=_onnx_cumprod,
    samples=[Sample(Draw((5, 3), -1, 1), axis=axis) for axis in (0, 1)],
)


def _to_factors(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The product of the other factors, with zeros counted and not divided by."""
    is_zero = x == 0
    factors, own = where(is_zero, 1, x), convert(is_zero, x.dtype)
    others = g * apply(PROD, factors, axes=axes) / factors
    other_zeros = sum(own, axes, keepdim=True) - own
    if not mode.grad_enabled:
        return where(other_zeros == 0, others, 0)
    # Beside one other zero the gradient is 0, but its own gradient is not.
    zeros = where(is_zero, x, 0)
    beside_one = where(other_zeros == 1, others * (sum(zeros, axes, keepdim=True) - zeros), 0)
    return where(other_zeros == 0, others, beside_one)


PROD: Op = reduction(
    "prod",
    MULTIPLY,
    lambda dtype: 1,
    _to_factors,
    onnx=lambda graph, y, x, axes: graph("ReduceProd", x, axes=axes) if axes else x,
)


@method()
def cumprod(x: TensorLike, dim: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """The running product along an axis.

    Args:
        x: Any tensor.
        dim: The axis. With None, the tensor is flattened first.
        dtype: The type to convert `x` to first.

    Example:
        >>> dpt.cumprod(dpt.to_tensor([1, 2, 3, 4]), 0).tolist()
        [1, 2, 6, 24]
    """
    x = _factors(x, dtype)
    line = flatten(x) if dim is None or not x.ndim else x
    result = apply(CUMPROD, line, axis=one_axis(dim or 0, line.ndim))
    return result if dim is None else reshape_exactly(result, x.dims)


@method()
def prod(
    x: TensorLike, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
) -> Tensor:
    """The product of the elements along axes. That of no elements is 1.

    Args:
        x: Any tensor.
        axis: An axis or several; None is all.
        keepdim: Whether those axes stay, with size 1.
        dtype: The type to convert `x` to first.
    """
    x = _factors(x, dtype)
    axes = some_axes(axis, x.ndim)
    if is_float(x.dtype):  # in float64, where the order of the factors seldom causes an overflow
        total = convert(apply(PROD, as_double(x), axes=axes), x.dtype)
        return reshape_exactly(total, reduced_dims(x, axes, keepdim))
    lines = as_lines(x, axes)  # ONNX Runtime's ReduceProd would take integers through float64
    last = lines.ndim - 1
    padded = concat([convert(ones((*lines.dims[:-1], 1)), x.dtype), lines], last)
    total = narrow(apply(CUMPROD, padded, axis=last), last, lines.dims[-1], 1)
    return reshape_exactly(total, reduced_dims(x, axes, keepdim))


def _factors(x: TensorLike, dtype: DTypeLike | None) -> Tensor:
    return promote(as_precise(x) if dtype is None else coerce(x, dtype), at_least="i")[0]
