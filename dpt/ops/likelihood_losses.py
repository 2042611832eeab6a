"""Losses of predicted chances, counts and spreads."""

import math
from typing import Any

from dpt.ir.dims import product, same_shape, with_dim
from dpt.ops.activations import log_sigmoid, sigmoid, softmax
from dpt.ops.arithmetic import maximum
from dpt.ops.axes import one_axis
from dpt.ops.casting import as_double, as_float, as_precise, convert, detach, widened
from dpt.ops.checks import forbid, require_option
from dpt.ops.creation import positions
from dpt.ops.functions import exp, log, log1p, sqrt
from dpt.ops.logic import where
from dpt.ops.losses import check_crossing, classes_of, cross_entropy, mse_loss, paired, reduced
from dpt.ops.moments import wide_sum
from dpt.ops.shapes import reshape_exactly, unsqueeze
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


def sigmoid_focal_loss(
    logit: TensorLike,
    label: TensorLike,
    normalizer: TensorLike | None = None,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "sum",
) -> Tensor:
    """Binary cross-entropy in which the answers that are already right count less.

    Args:
        logit: Scores, of any shape.
        label: Of that shape, from 0 to 1.
        normalizer: One number to divide by, such as the count of positives.
        alpha: The weight of label 1. That of label 0 is `1 - alpha`.
        gamma: Each loss is multiplied by the chance of the wrong answer, to this power.
        reduction: "sum", "mean" or "none".

    Example:
        >>> round(F.sigmoid_focal_loss([0.0], [1.0]).item(), 4)
        0.0433
    """
    given, x, y = paired("sigmoid_focal_loss", logit, label)
    require_option(gamma >= 0, gamma, "sigmoid_focal_loss: gamma must be at least 0, not {}.")
    entropy = -(y * log_sigmoid(x) + (1 - y) * log_sigmoid(-x))
    miss = y * sigmoid(-x) + (1 - y) * sigmoid(x)
    # The floor keeps the gradient of a power below 1 finite where the miss has underflowed.
    losses = (alpha * y + (1 - alpha) * (1 - y)) * maximum(miss, 1e-37) ** gamma * entropy
    if normalizer is not None:
        if product((divisor := as_tensor(normalizer)).dims) != 1:
            raise ValueError(
                f"sigmoid_focal_loss: normalizer must be one number, not of shape {divisor.shape}."
            )
        losses = losses / convert(reshape_exactly(divisor, ()), x.dtype)
    return convert(reduced(losses, reduction), given.dtype)


def softmax_with_cross_entropy(
    logits: TensorLike,
    label: TensorLike,
    soft_label: bool = False,
    ignore_index: int = -100,
    *,
    return_softmax: bool = False,
    axis: int = -1,
) -> Any:
    """Each sample's `cross_entropy`, with the class axis kept at size 1.

    Args:
        logits: Class scores.
        label: Integers, with the class axis left out or of size 1; or distributions.
        soft_label: Whether they are distributions.
        ignore_index: A label whose loss is 0.
        return_softmax: Whether to return a pair, of the losses and the probabilities.
        axis: That of the classes.
    """
    scores = as_tensor(logits)
    losses = cross_entropy(scores, label, None, ignore_index, "none", soft_label, axis)
    losses = reshape_exactly(losses, with_dim(scores.dims, one_axis(axis, scores.ndim), 1))
    return (losses, softmax(scores, axis)) if return_softmax else losses


def dice_loss(input: TensorLike, label: TensorLike, epsilon: float = 1e-5) -> Tensor:
    """The mean, over the samples, of 1 less the overlap of a segmentation with its labels.

    Args:
        input: Probabilities, `[batch, ..., classes]`.
        label: Integers, `[batch, ..., 1]`.
        epsilon: Added to the denominator, which is the sum of the two areas.
    """
    given, label = as_float(as_precise(input)), as_tensor(label)
    if given.ndim < 2 or not same_shape(label.dims, (*given.dims[:-1], 1)):
        raise ValueError(
            "dice_loss takes an input of [batch, ..., classes] and labels of [batch, ..., 1], not "
            f"{given.shape} and {label.shape}."
        )
    x, count, axes = widened(given), given.dims[-1], list(range(1, given.ndim))
    y = convert(classes_of(label, count, x.dtype) == positions(count), x.dtype)
    # 1 - 2 x y / (x + y), as a sum with no difference that could cancel.
    missed = wide_sum(where(y == 1, 1 - x, x), axes)
    losses = (missed + epsilon) / (wide_sum(x + y, axes) + epsilon)
    return convert(convert(losses, x.dtype).mean(), given.dtype)


def log_loss(input: TensorLike, label: TensorLike, epsilon: float = 1e-4) -> Tensor:
    """Each element's `-label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)`.

    Args:
        input: Probabilities, usually `[batch, 1]`.
        label: Of that shape, from 0 to 1.
        epsilon: Keeps the logarithms finite.
    """
    given, p, y = paired("log_loss", input, label)
    rest = 1 - p  # exact where p is above a half

    def log_of(chance: Tensor, other: Tensor) -> Tensor:
        is_small = chance < 0.5
        return where(is_small, log(chance + epsilon), log1p(epsilon - where(is_small, 0, other)))

    return convert(-(y * log_of(p, rest) + (1 - y) * log_of(rest, p)), given.dtype)


def square_error_cost(input: TensorLike, label: TensorLike) -> Tensor:
    """Each element's `(input - label) ** 2`.

    Args:
        input: Of any shape.
        label: Of the same shape.
    """
    return mse_loss(input, label, "none")


def poisson_nll_loss(
    input: TensorLike,
    label: TensorLike,
    log_input: bool = True,
    full: bool = False,
    epsilon: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts, `rate - label * log(rate)`.

    Args:
        input: The predicted rates, or their logarithms.
        label: Counts, of the same shape.
        log_input: Whether `input` holds logarithms.
        full: Whether to add Stirling's approximation of `log(label!)`, for labels above 1.
        epsilon: Added to a rate before its logarithm is taken; positive.
        reduction: "mean", "sum" or "none".
    """
    require_option(epsilon > 0, epsilon, "poisson_nll_loss: epsilon must be positive, not {}.")
    given, x, y = paired("poisson_nll_loss", input, label)
    dtype = x.dtype
    if full:  # whose terms are of the size of y log(y), and leave one of log(y)
        x, y = as_double(x), as_double(y)
    losses = exp(x) - y * x if log_input else x - y * log(x + epsilon)
    if full:
        n = maximum(y, 1)
        losses = losses + where(y > 1, n * log(n) - n + 0.5 * log(2 * math.pi * n), 0)
    return convert(reduced(convert(losses, dtype), reduction), given.dtype)


def gaussian_nll_loss(
    input: TensorLike,
    label: TensorLike,
    variance: TensorLike,
    full: bool = False,
    epsilon: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood under a normal distribution whose variance is predicted too.

    It is `(log(variance) + (input - label) ** 2 / variance) / 2`.

    Args:
        input: The predicted means.
        label: Of the same shape.
        variance: Of that shape, or with the last axis left out or of size 1. None may be negative.
        full: Whether to add the constant, `log(2 * pi) / 2`.
        epsilon: The least that a variance counts as. A smaller one still gets its gradient.
        reduction: "mean", "sum" or "none".
    """
    given, y, spread = as_float(as_precise(input)), as_tensor(label), as_tensor(variance)
    check_crossing("gaussian_nll_loss", given, y)
    x, leading = widened(given), given.dims[:-1]
    if x.ndim and same_shape(spread.dims, leading):
        spread = unsqueeze(spread, -1)
    if not (same_shape(spread.dims, x.dims) or same_shape(spread.dims, (*leading, 1))):
        raise ValueError(
            f"gaussian_nll_loss: an input of shape {x.shape} needs a variance of that shape, or "
            f"with its last axis left out or of size 1, not {spread.shape}."
        )
    spread = convert(spread, x.dtype)
    forbid(spread < 0, spread, "gaussian_nll_loss: the variance {} is negative.", x.dtype)
    spread = where(spread < epsilon, spread - detach(spread) + epsilon, spread)
    errors = (x - convert(y, x.dtype)) / sqrt(spread)  # divided first, to put off an overflow
    losses = 0.5 * (log(spread) + errors * errors) + (0.5 * math.log(2 * math.pi) if full else 0)
    return convert(reduced(losses, reduction), given.dtype)
