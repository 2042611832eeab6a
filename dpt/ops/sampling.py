"""Drawing classes according to their weights, coin tosses and permutations."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.kinds import epsilon, is_float
from dpt.ops.casting import as_float, coerce, convert, detach
from dpt.ops.checks import forbid
from dpt.ops.creation import size_of, zeros_like
from dpt.ops.functions import log
from dpt.ops.logic import isfinite, where
from dpt.ops.random import rand
from dpt.ops.reductions import cumsum, sum
from dpt.ops.selection import TAKE_ALONG, argsort, topk
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike, method

_MOST_CLASS_BITS = 40


def randperm(n: int, dtype: DTypeLike = "int64") -> Tensor:
    """The numbers from 0 to n - 1, in a random order."""
    kind = dtypes.as_dtype(dtype)
    largest = 2 / epsilon(kind) if is_float(kind) else np.iinfo(kind).max
    if isinstance(n, int | np.integer) and n - 1 > largest:
        raise ValueError(f"randperm needs a dtype that holds 0 to {n - 1}, not {kind}.")
    return coerce(argsort(rand([n], dtypes.float64)), kind)


@method()
def bernoulli(x: TensorLike) -> Tensor:
    """For each element, a random 1 with the chance that `x` gives, and otherwise 0."""
    x = detach(as_float(x))
    forbid(~((x >= 0) & (x <= 1)), x, "bernoulli: the chance {} is not from 0 to 1.", x.dtype)
    return convert(rand(x.dims, dtypes.float64) < x, x.dtype)


@method()
def multinomial(x: TensorLike, num_samples: int = 1, replacement: bool = False) -> Tensor:
    """Random positions, drawn in proportion to weights.

    Args:
        x: Weights, [categories] or [rows, categories]. They need not add up to 1.
        num_samples: How many to draw, which is the size of the result's last axis.
        replacement: Whether a position may be drawn again.

    Example:
        >>> dpt.multinomial(dpt.to_tensor([0.0, 2.0, 0.0]), 2, replacement=True).tolist()
        [1, 1]
    """
    x, count = detach(as_float(x)), operator.index(num_samples)
    if x.ndim not in (1, 2) or x.dims[-1] == 0 or count < 1:
        raise ValueError(
            "multinomial takes a vector or a matrix of weights, and at least one sample; "
            f"not shape {x.shape} and {count}."
        )
    weights, needed = convert(x, dtypes.float64), 1 if replacement else count
    message = "multinomial: a weight is {}, but all must be finite and not negative."
    forbid((weights < 0) | ~isfinite(weights), weights, message, x.dtype)
    positive = sum(weights != 0, -1)
    message = f"multinomial: a row has {{}} weights above 0, and this draw needs {needed}."
    forbid(positive < needed, positive, message, x.dtype)
    if needed > 1:  # each class arrives after an exponential wait, and the first ones are taken
        waits = -log(1 - rand(x.dims, dtypes.float64))
        return topk(where(weights > 0, log(weights) - log(waits), float("-inf")), count)[1]
    totals = cumsum(weights, -1)
    return _first_above(totals, rand((*x.dims[:-1], count), dtypes.float64) * totals[..., -1:])


def _first_above(totals: Tensor, targets: Tensor) -> Tensor:
    """A binary search in each rising row."""
    classes, found = totals.dims[-1], zeros_like(targets, dtypes.int64)
    last = size_of(classes - 1)
    for bit in reversed(range(last.bit_length() if isinstance(last, int) else _MOST_CLASS_BITS)):
        further = found + 2**bit
        fits = further <= last
        before = apply(TAKE_ALONG, totals, where(fits, further - 1, 0), axis=totals.ndim - 1)
        found = where(fits & (before <= targets), further, found)
    return found
