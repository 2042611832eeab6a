"""Activations that pull small or negative inputs toward zero."""

from dpt.ir.op import Op
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.checks import require_option
from dpt.ops.functions import expm1, tanh
from dpt.ops.logic import where
from dpt.ops.shortcuts import with_gradients
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike


def celu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere.

    Args:
        x: Of any shape.
        alpha: How far below zero the result can go. It must not be 0.
    """
    require_option(alpha != 0, alpha, "celu: alpha must not be {}.")
    x = as_float(x)
    return where(x > 0, x, convert(alpha * expm1(where(x > 0, 0, x) / alpha), x.dtype))


def hardshrink(x: TensorLike, threshold: float = 0.5) -> Tensor:
    """Zero for the elements that are near zero, and `x` for the others.

    Args:
        x: Of any shape.
        threshold: The largest size that becomes zero.
    """
    x = as_float(x)
    return where(x.abs() <= threshold, 0, x)


def softshrink(x: TensorLike, threshold: float = 0.5) -> Tensor:
    """Move each element toward zero, but not past it.

    Args:
        x: Of any shape.
        threshold: How far to move it; at least 0.
    """
    require_option(threshold >= 0, threshold, "softshrink: threshold must be at least 0, not {}.")
    x = as_float(x)
    return where(x.abs() <= threshold, 0, x - x.sign() * threshold)


def thresholded_relu(x: TensorLike, threshold: float = 1.0) -> Tensor:
    """`x` where it is above a threshold, and zero elsewhere.

    Args:
        x: Of any shape.
        threshold: The largest element that becomes zero.
    """
    x = as_float(x)
    return where(x <= threshold, 0, x)


_TANHSHRINK = Op("tanhshrink", gradients=[lambda g, y, x: g * tanh(x) ** 2])


def tanhshrink(x: TensorLike) -> Tensor:
    """`x - tanh(x)`.

    Args:
        x: Of any shape.
    """
    given = as_float(x)
    with no_grad():
        wide = widened(given)
        # Near 0 the difference would cancel. Lambert's fraction has tanh(x) = x / (1 + tail).
        square = wide * wide
        tail = square / 17
        for odd in range(15, 1, -2):
            tail = square / (odd + tail)
        result = convert(
            where(square < 0.5, wide * tail / (1 + tail), wide - tanh(wide)), given.dtype
        )
    return with_gradients(_TANHSHRINK, result, given)
