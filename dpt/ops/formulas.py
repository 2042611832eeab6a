"""Short formulas that have a name of their own."""

import functools
import operator
from collections.abc import Sequence

from dpt.ir.kinds import is_float
from dpt.ops.arithmetic import add, clip
from dpt.ops.axes import Axes, one_axis
from dpt.ops.casting import as_float, as_precise, clone, convert, promote
from dpt.ops.creation import numel
from dpt.ops.functions import ceil, exp, floor, log, log1p
from dpt.ops.logic import masked_fill, where
from dpt.ops.reductions import sum
from dpt.ops.slicing import concat, slice_axis
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


def add_n(inputs: Tensor | Sequence[TensorLike]) -> Tensor:
    """The sum of the tensors in a list."""
    terms = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not terms:
        raise ValueError("add_n needs at least one tensor.")
    return functools.reduce(add, terms) if len(terms) > 1 else clone(terms[0])


@method()
def trunc(input: TensorLike) -> Tensor:
    """Each element rounded toward zero."""
    x = as_tensor(input)
    return where(x < 0, ceil(x), floor(x)) if is_float(x.dtype) else clone(x)


@method()
def frac(x: TensorLike) -> Tensor:
    """The fractional part of each element, which has that element's sign."""
    return as_tensor(x) - trunc(x)


@method()
def heaviside(x: TensorLike, y: TensorLike) -> Tensor:
    """The step function: 1 where `x` is above 0, `y` where it is 0, and otherwise 0."""
    x, y = promote(x, y)
    return where(x == 0, y, convert(x > 0, x.dtype))


@method()
def logit(x: TensorLike, eps: float | None = None) -> Tensor:
    """`log(x / (1 - x))`, the inverse of the sigmoid. `eps` keeps `x` that far from 0 and 1."""
    x = as_float(as_precise(x))
    x = x if eps is None else clip(x, eps, 1 - eps)
    return log(x / (1 - x))


@method()
def logaddexp(x: TensorLike, y: TensorLike) -> Tensor:
    """`log(exp(x) + exp(y))`, without overflow."""
    x, y = promote(x, y, at_least="f")
    high, low = where(x > y, x, y), where(x > y, y, x)
    gap = masked_fill(low - high, (low == high) & high.isinf(), 0)
    return high + log1p(exp(gap))


@method()
def count_nonzero(x: TensorLike, axis: Axes = None, keepdim: bool = False) -> Tensor:
    """How many elements along `axis`, or in all, are not 0."""
    return sum(as_tensor(x) != 0, axis, keepdim=keepdim)


@method()
def is_empty(x: TensorLike) -> Tensor:
    """Whether a tensor has no elements, as a boolean tensor."""
    return numel(x) == 0


@method()
def diff(
    x: TensorLike,
    n: int = 1,
    axis: int = -1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """The differences between neighbours along an axis. For booleans, whether they differ.

    Args:
        x: A tensor of at least one axis.
        n: How many times to take differences.
        axis: The axis, which gets `n` shorter.
        prepend: Entries to put before those of `x` first.
        append: Entries to put after them.
    """
    if operator.index(n) < 1:
        raise ValueError(f"diff: n must be at least 1, not {n}.")
    parts = [part for part in (prepend, x, append) if part is not None]
    x = concat(parts, axis) if len(parts) > 1 else as_tensor(x)
    axis = one_axis(axis, x.ndim)
    for _ in range(n):
        later, earlier = slice_axis(x, axis, slice(1, None)), slice_axis(x, axis, slice(-1))
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x
