"""Normalization over the last axis: layer norm if it is `centered`, and RMS norm if not.

The gradient works the rows' statistics out again, so only the input is kept.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from dpt.ir.dims import same_shape
from dpt.ir.kinds import is_float
from dpt.ir.op import Cut, Draw, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ops.casting import convert, widened
from dpt.ops.composites import composite
from dpt.ops.functions import rsqrt
from dpt.ops.moments import center, mean_square, wide_mean
from dpt.ops.reductions import mean
from dpt.tensor.dispatch import apply_all
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


def _standardized(x: Tensor, epsilon: float, centered: bool) -> tuple[Tensor, Tensor]:
    """The rows, and the factor that scaled each."""
    rows = center(widened(x), lambda y: wide_mean(y, -1))[0] if centered else widened(x)
    factor = convert(rsqrt(mean_square(rows, -1) + epsilon), rows.dtype)
    return rows * factor, factor


def _normalized(x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any) -> list[Tensor]:
    return [convert(_standardized(x, **attrs)[0] * weight + bias, x.dtype)]


def _gradients(
    g: Tensor, x: Tensor, weight: Tensor, epsilon: float, centered: bool
) -> list[Tensor]:
    standard, factor = _standardized(x, epsilon, centered)
    pull = widened(g) * weight
    uneven = pull - mean(pull, -1, keepdim=True) if centered else pull
    rows = (uneven - standard * mean(pull * standard, -1, keepdim=True)) * factor
    gradients = rows, (g * standard)._sum_to(weight.dims), g._sum_to(weight.dims)
    return [convert(gradient, x.dtype) for gradient in gradients]


def _pullback(
    gs: Sequence[Tensor], ys: object, x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any
) -> list[Tensor]:
    if mode.grad_enabled:
        return _gradients(gs[0], x, weight, **attrs)
    return apply_all(ROW_NORM_GRADIENT, gs[0], x, weight, **attrs)


def _check(rows: Sequence[Typed], vectors: Sequence[Typed], epsilon: float, centered: bool) -> None:
    inputs, (shape, dtype) = [*rows, *vectors], (rows[0].shape, rows[0].dtype)
    if not (
        shape
        and is_float(dtype)
        and all(x.dtype == dtype for x in inputs)
        and all(same_shape(x.shape, shape) for x in rows)
        and all(same_shape(x.shape, shape[-1:]) for x in vectors)
    ):
        raise ValueError(f"{', '.join(map(describe, inputs))} are not rows and their weights")
    if not (isinstance(epsilon, float) and isinstance(centered, bool)):
        raise ValueError(f"it takes a float and a truth value, not {epsilon!r} and {centered!r}")


def _result_type(x: Typed, weight: Typed, bias: Typed, **attrs: Any) -> list[Type]:
    _check([x], [weight, bias], **attrs)
    return [Type(x.shape, x.dtype)]


def _gradient_types(g: Typed, x: Typed, weight: Typed, **attrs: Any) -> list[Type]:
    _check([x, g], [weight], **attrs)
    return [Type(like.shape, x.dtype) for like in (x, weight, weight)]


def _cuts(results: object, x: Typed, *vectors: Typed, **attrs: Any) -> Iterator[Cut]:
    for axis in range(len(x.shape) - 1):
        yield Cut((axis, None, None), (axis,))


def _gradient_cuts(results: object, g: Typed, *others: Typed, **attrs: Any) -> Iterator[Cut]:
    for axis in range(len(g.shape) - 1):
        yield Cut((axis, axis, None), (axis, PARTIAL, PARTIAL))


_ROWS, _VECTOR = Draw((5, 2, 4)), Draw((4,), -1, 1)
ROW_NORM = composite(
    "row_norm",
    _result_type,
    _normalized,
    cuts=_cuts,
    pullback=_pullback,
    samples=[Sample(_ROWS, _VECTOR, _VECTOR, epsilon=0.5, centered=c) for c in (True, False)],
)
ROW_NORM_GRADIENT = composite(
    "row_norm_gradient",
    _gradient_types,
    _gradients,
    cuts=_gradient_cuts,
    samples=[
        Sample(Draw((5, 2, 4), -0.5, 0.5), _ROWS, _VECTOR, epsilon=0.5, centered=c)
        for c in (True, False)
    ],
)
