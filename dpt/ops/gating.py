"""Activations that choose among the elements along an axis."""

import functools

from dpt.ops.activations import sigmoid, softmax
from dpt.ops.arithmetic import maximum
from dpt.ops.axes import one_axis
from dpt.ops.casting import as_float, as_precise, convert, detach, widened
from dpt.ops.checks import require_option
from dpt.ops.creation import positions
from dpt.ops.functions import log
from dpt.ops.random import rand
from dpt.ops.reductions import argmax
from dpt.ops.shapes import reshape_exactly
from dpt.ops.slicing import split, unbind
from dpt.tensor import dtypes
from dpt.tensor.tensor import Tensor, TensorLike


def glu(x: TensorLike, axis: int = -1) -> Tensor:
    """The gated linear unit: the first half along an axis, times the sigmoid of the second.

    Args:
        x: Of an even size along `axis`.
        axis: The axis to halve.
    """
    x = as_float(x)
    if isinstance(size := x.dims[one_axis(axis, x.ndim)], int) and size % 2:
        raise ValueError(f"glu: axis {axis} of shape {x.shape} must have an even size.")
    values, gates = split(x, 2, axis)
    return values * sigmoid(gates)


def maxout(x: TensorLike, groups: int, axis: int = 1) -> Tensor:
    """The largest of each run of neighbouring channels.

    Args:
        x: Such as `[batch, channels, height, width]`.
        groups: The length of a run, by which the number of channels is divided.
        axis: That of the channels.
    """
    x = as_float(x)
    axis = one_axis(axis, x.ndim)
    if groups < 1 or not isinstance(channels := x.dims[axis], int) or channels % groups:
        raise ValueError(f"maxout: axis {axis} of shape {x.shape} has no runs of {groups}.")
    runs = reshape_exactly(x, (*x.dims[:axis], channels // groups, groups, *x.dims[axis + 1 :]))
    # Of equal elements, the first alone gets the gradient.
    return functools.reduce(lambda best, other: maximum(other, best), unbind(runs, axis + 1))


def gumbel_softmax(
    x: TensorLike, temperature: float = 1.0, hard: bool = False, axis: int = -1
) -> Tensor:
    """A draw from the classes that `softmax(x)` gives, smoothed so that it has a gradient.

    Args:
        x: Scores.
        temperature: Positive. The lower it is, the closer the result comes to one-hot.
        hard: Whether to give the one-hot draw itself, with the gradient of the smooth one.
        axis: That of the classes.

    Example:
        >>> F.gumbel_softmax(dpt.to_tensor([0.0, 99.0, 0.0]), hard=True).tolist()
        [0.0, 1.0, 0.0]
    """
    message = "gumbel_softmax: temperature must be positive, not {}."
    require_option(temperature > 0, temperature, message)
    given = as_float(as_precise(x))
    scores, axis = widened(given), one_axis(axis, given.ndim)
    noise = -log(-log(maximum(rand(given.dims, dtypes.float64), 1e-300)))
    scores = scores + convert(noise, scores.dtype)
    draw = softmax(scores / temperature, axis)
    if hard:
        classes = positions(given.dims[axis], given.ndim - axis - 1)
        chosen = argmax(scores, axis, keepdim=True) == classes
        draw = convert(chosen, draw.dtype) + (draw - detach(draw))
    return convert(draw, given.dtype)
