"""Losses for questions that have the answer yes or no."""

from dpt.ir.op import Op
from dpt.ops.activations import log_sigmoid
from dpt.ops.arithmetic import maximum
from dpt.ops.casting import convert
from dpt.ops.checks import forbid
from dpt.ops.functions import log, log1p
from dpt.ops.losses import paired, reduced
from dpt.ops.shapes import broadcast_to
from dpt.ops.shortcuts import with_gradients
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor, TensorLike


def _logs(p: Tensor) -> tuple[Tensor, Tensor]:
    """Of the chances of yes and of no."""
    return maximum(log(p), -100), maximum(log1p(-p), -100)


# Finite even where a probability has rounded to 0 or 1.
_OF_PROBABILITIES = Op(
    "binary_cross_entropy",
    gradients=[
        lambda g, loss, p, y: g * (p - y) / maximum(p * (1 - p), 1e-12),
        lambda g, loss, p, y: g * (_logs(p)[1] - _logs(p)[0]),
    ],
)


def binary_cross_entropy(
    input: TensorLike, label: TensorLike, weight: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of yes-or-no predictions, from probabilities.

    Each element's loss is at most 100.

    Args:
        input: The probability of yes, from 0 to 1, in any shape.
        label: From 0 to 1, in the same shape.
        weight: A factor on each loss, which broadcasts to that shape.
        reduction: "mean", "sum" or "none".

    Example:
        >>> print(f"{F.binary_cross_entropy(dpt.to_tensor([0.5]), dpt.to_tensor([1.0])):.3f}")
        0.693
    """
    given, p, y = paired("binary_cross_entropy", input, label)
    message = (
        "binary_cross_entropy: the input {} is not from 0 to 1. For scores, use "
        "binary_cross_entropy_with_logits."
    )
    forbid((p < 0) | (p > 1), p, message, p.dtype)
    with no_grad():
        yes, no = _logs(p)
        losses = (y - 1) * no - y * yes
    losses = with_gradients(_OF_PROBABILITIES, losses, p, y)
    return convert(reduced(_weighted(losses, weight), reduction), given.dtype)


def binary_cross_entropy_with_logits(
    logit: TensorLike,
    label: TensorLike,
    weight: TensorLike | None = None,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(logit)`, accurate for scores of any size.

    Args:
        logit: The score for yes, in any shape.
        label: From 0 to 1, in the same shape.
        weight: A factor on each loss, which broadcasts to that shape.
        reduction: "mean", "sum" or "none".
        pos_weight: A factor on the term for yes alone, which broadcasts likewise.

    Example:
        >>> print(f"{F.binary_cross_entropy_with_logits(dpt.zeros([4]), dpt.ones([4])):.3f}")
        0.693
    """
    given, x, y = paired("binary_cross_entropy_with_logits", logit, label)
    losses = (y - 1) * log_sigmoid(-x) - _weighted(y, pos_weight) * log_sigmoid(x)
    return convert(reduced(_weighted(losses, weight), reduction), given.dtype)


def _weighted(x: Tensor, weight: TensorLike | None) -> Tensor:
    return x if weight is None else x * broadcast_to(convert(as_tensor(weight), x.dtype), x.dims)
