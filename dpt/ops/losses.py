"""Loss functions. A mean is always over the whole batch."""

import itertools
from collections.abc import Callable

import numpy as np

from dpt.ir.dims import Dim, may_equal, product, same_shape, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import DType
from dpt.ops.activations import log_softmax
from dpt.ops.arithmetic import square
from dpt.ops.axes import one_axis
from dpt.ops.casting import as_float, as_precise, coerce, convert, detach, promote, widened
from dpt.ops.checks import forbid
from dpt.ops.creation import positions, size_of
from dpt.ops.functions import exp, log
from dpt.ops.indexing import TAKE
from dpt.ops.logic import where
from dpt.ops.reductions import largest_of, mean, sum
from dpt.ops.selection import TAKE_ALONG
from dpt.ops.shapes import flatten, reshape_exactly, unsqueeze
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor, TensorLike


def cross_entropy(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of class scores against labels.

    A mean divides by the total weight of the labels that are not ignored, and is 0 if there are
    none.

    Args:
        input: Scores, [..., classes].
        label: Integer classes, in the shape of `input` with the class axis left out or of size 1.
        weight: A factor for each class, [classes].
        ignore_index: A label that adds no loss, as for padding.
        reduction: "mean", "sum" or "none".
        soft_label: Whether `label` holds a distribution over the classes, in the shape of `input`.
        axis: The axis of the classes.
        use_softmax: False if `input` holds probabilities already.
        label_smoothing: The share of each label that is spread evenly over the classes.

    Example:
        >>> scores, labels = dpt.zeros([2, 10]), dpt.to_tensor([3, 7])
        >>> print(f"{F.cross_entropy(scores, labels):.3f}")
        2.303
    """
    _check_reduction(reduction)
    given, label = as_float(as_precise(input)), as_tensor(label)
    x = widened(given)
    axis = one_axis(axis, x.ndim)
    if not use_softmax:  # the floor keeps an underflow from making every weight NaN
        x = log(x.clip(float(np.finfo(x.dtype).tiny)))
    options = weight, ignore_index, reduction, axis, soft_label, label_smoothing, use_softmax
    return convert(_class_loss("cross_entropy", x, label, *options), given.dtype)


def nll_loss(
    input: TensorLike,
    label: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood: `cross_entropy` for log-probabilities.

    `input` is [rows, classes, ...] and `label` is [rows, ...]. The other arguments are those of
    `cross_entropy`.
    """
    _check_reduction(reduction)
    given = as_float(as_precise(input))
    if given.ndim < 2:
        raise ValueError(f"nll_loss takes an input of [rows, classes, ...], not {given.shape}.")
    options = weight, ignore_index, reduction
    loss = _class_loss("nll_loss", widened(given), as_tensor(label), *options, axis=1)
    if reduction == "none":
        loss = reshape_exactly(loss, given.dims[:1] + given.dims[2:])
    return convert(loss, given.dtype)


def _class_loss(
    name: str,
    x: Tensor,
    label: Tensor,
    weight: TensorLike | None,
    ignore_index: int,
    reduction: str,
    axis: int,
    soft_label: bool = False,
    label_smoothing: float = 0.0,
    use_softmax: bool = False,
) -> Tensor:
    """`x` has log-probabilities or, with `use_softmax`, scores."""
    dims, dtype = x.dims, x.dtype
    class_weights = None if weight is None else class_weights_of(name, weight, x, axis)
    is_smoothed = isinstance(label_smoothing, Tensor) or label_smoothing != 0

    # As in Paddle, smoothing takes labels of the input's shape for distributions.
    if soft_label or (is_smoothed and label.dims == dims):
        _check_label_shape(name, label, x, dims)
        target = convert(label, dtype)
        if is_smoothed:
            target = _smoothed(target, 1 / size_of(dims[axis]), label_smoothing)
        losses = _soft_losses(target, log_softmax(x, axis) if use_softmax else x, axis)
        if class_weights is None:
            return reduced(losses, reduction)
        weights = sum(target * class_weights, axis, keepdim=True)
    else:
        kept = with_dim(dims, axis, 1)
        dropped = dims[:axis] + dims[axis + 1 :]
        _check_label_shape(name, label, x, kept if label.ndim == x.ndim else dropped)
        classes = _integers(reshape_exactly(label, kept))
        counted = classes != ignore_index
        _check_labels(classes, counted, dims[axis], dtype)
        if is_smoothed or use_softmax or not _is_worth_gathering(x, axis):
            chosen = (classes == positions(dims[axis], x.ndim - axis - 1)) & counted
            target = convert(chosen, dtype)
            if is_smoothed:
                target = _smoothed(target, 1 / size_of(dims[axis]), label_smoothing) * counted
                losses = _soft_losses(target, log_softmax(x, axis) if use_softmax else x, axis)
            else:
                losses = where(counted, _hard_losses(chosen, x, axis, use_softmax), 0)
            if class_weights is not None:
                weights = sum(target * class_weights, axis, keepdim=True)
        else:
            # Inside the axis even if the check fails, since that may be heard later.
            places = where((classes >= 0) & (classes < size_of(dims[axis])), classes, 0)
            losses = where(counted, 0 - apply(TAKE_ALONG, x, places, axis=axis), 0)
            if class_weights is not None:
                weights = where(counted, apply(TAKE, flatten(class_weights), places), 0)
        if class_weights is None:
            weights = convert(counted, dtype)

    if class_weights is not None:
        losses = losses * weights
    if reduction == "mean":
        total = sum(weights)
        return sum(losses) / where(total == 0, 1, total)
    if reduction == "sum":
        return sum(losses)
    return losses if soft_label or is_smoothed else reshape_exactly(losses, label.dims)


def kl_div(input: TensorLike, label: TensorLike, reduction: str = "mean") -> Tensor:
    """The Kullback-Leibler divergence: `label * (log(label) - input)`.

    Args:
        input: Log-probabilities.
        label: Probabilities, in the same shape.
        reduction: "mean" divides by the number of elements, and "batchmean" by that of rows, as the
            definition does. Or "sum" or "none".
    """
    _check_reduction(reduction, "batchmean")
    given, log_q, p = paired("kl_div", input, label)
    is_impossible = p <= 0
    losses = p * where(is_impossible, 0, log(where(is_impossible, 1, p)) - log_q)
    if reduction == "batchmean":
        return convert(sum(losses) / size_of(product(losses.dims[:1])), given.dtype)
    return convert(reduced(losses, reduction), given.dtype)


def label_smooth(
    label: TensorLike, prior_dist: TensorLike | None = None, epsilon: float = 0.1
) -> Tensor:
    """Move a share `epsilon` of each distribution to `prior_dist`, by default the even one."""
    target = as_float(label)
    classes = target.dims[-1:]
    if classes in ((), (0,)):
        raise ValueError(
            f"label_smooth takes distributions over the last axis, not shape {target.shape}."
        )
    if prior_dist is None:
        return _smoothed(target, 1 / size_of(classes[0]), epsilon)
    prior = convert(as_tensor(prior_dist), target.dtype)
    if not (same_shape(prior.dims, classes) or same_shape(prior.dims, (1, *classes))):
        raise ValueError(
            f"label_smooth: labels of shape {target.shape} need a prior_dist of shape "
            f"{[1, *classes]}, not {prior.shape}."
        )
    return _smoothed(target, reshape_exactly(prior, classes), epsilon)


def _smoothed(target: Tensor, prior: Tensor | float, share: Tensor | float) -> Tensor:
    message = "Label smoothing must be from 0 to 1, but is {}."
    if isinstance(share, Tensor):
        forbid(~((share >= 0) & (share <= 1)), share, message, target.dtype)
    elif not 0 <= share <= 1:
        raise ValueError(message.format(share))
    return target * (1 - share) + prior * share


def _is_worth_gathering(x: Tensor, axis: int) -> bool:
    """Not if a step computes `x` in a loop, as it does `log_softmax`. Comparing each class with the
    label joins that loop, so `x` is never stored, and a large product before it can be tiled.
    """
    if x._lengths is not None or not isinstance(x.dims[axis], int) or x.dims[axis] == 0:
        return False
    if (recorder := mode.recorder) is None:
        return True
    value = recorder.value_of(x)
    for operation in reversed(recorder.program.operations):
        if value in operation.outputs:
            if not operation.op.view:
                return not operation.op.elementwise
            value = operation.inputs[0]
    return True


def _hard_losses(chosen: Tensor, x: Tensor, axis: int, use_softmax: bool) -> Tensor:
    """Only the chosen scores are normalized, which spares two passes over all the others."""
    picked = sum(where(chosen, x, 0), axis, keepdim=True)
    if not use_softmax:
        return 0 - picked
    largest = largest_of(detach(x), axis)
    return log(sum(exp(x - largest), axis, keepdim=True)) - (picked - largest)


def _soft_losses(target: Tensor, log_p: Tensor, axis: int) -> Tensor:
    return -sum(target * where(target == 0, log_p.clip(-1e30), log_p), axis, keepdim=True)


def mse_loss(input: TensorLike, label: TensorLike, reduction: str = "mean") -> Tensor:
    """The squared error between `input` and `label`, which have one shape.

    `reduction` is "mean", "sum" or "none".

    Example:
        >>> F.mse_loss(dpt.to_tensor([1.0, 4.0]), dpt.to_tensor([1.0, 2.0])).item()
        2.0
    """
    return _error_loss("mse_loss", input, label, reduction, square)


def l1_loss(input: TensorLike, label: TensorLike, reduction: str = "mean") -> Tensor:
    """The absolute error between `input` and `label`. Its arguments are those of `mse_loss`."""
    return _error_loss("l1_loss", input, label, reduction, abs)


def smooth_l1_loss(
    input: TensorLike, label: TensorLike, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Huber's loss: half the squared error up to `delta`, and a straight line beyond.

    The other arguments are those of `mse_loss`.
    """

    def huber(error: Tensor) -> Tensor:
        size = abs(error)
        return where(size <= delta, size**2 / 2, delta * (size - delta / 2))

    return _error_loss("smooth_l1_loss", input, label, reduction, huber)


def one_hot(x: TensorLike, num_classes: int) -> Tensor:
    """For each integer in `x`, a vector of `num_classes` floats with a 1 at that position.

    Example:
        >>> F.one_hot(dpt.to_tensor([2]), 3).tolist()
        [[0.0, 0.0, 1.0]]
    """
    classes = unsqueeze(_integers(as_tensor(x)), -1)
    _check_labels(classes, True, num_classes, dtypes.as_dtype(None))
    return coerce(classes == positions(num_classes), dtypes.as_dtype(None))


def _error_loss(
    name: str,
    input: TensorLike,
    label: TensorLike,
    reduction: str,
    loss_of: Callable[[Tensor], Tensor],
) -> Tensor:
    x, y = promote(as_precise(input), label, at_least="f")
    check_crossing(name, x, y)
    return convert(reduced(loss_of(widened(x) - widened(y)), reduction), x.dtype)


def check_crossing(name: str, x: Tensor, y: Tensor) -> None:
    """Raise if each would be stretched to fit the other, as [N] and [N, 1] would."""
    if _is_stretched(x, y) and _is_stretched(y, x):
        raise ValueError(
            f"{name}: shapes {x.shape} and {y.shape} would compare every row with every other. "
            "Reshape the label to the input's shape."
        )


def _is_stretched(x: Tensor, other: Tensor) -> bool:
    pairs = itertools.zip_longest(x.dims[::-1], other.dims[::-1], fillvalue=1)
    return any(dim == 1 != full for dim, full in pairs)


def paired(name: str, input: TensorLike, label: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
    """The input as it is, and both in the type to compute in."""
    given, y = as_float(as_precise(input)), as_tensor(label)
    if not same_shape(given.dims, y.dims):
        raise ValueError(
            f"{name}: an input of shape {given.shape} needs labels of that shape, not {y.shape}."
        )
    x = widened(given)
    return given, x, convert(y, x.dtype)


def reduced(losses: Tensor, reduction: str) -> Tensor:
    _check_reduction(reduction)
    return mean(losses) if reduction == "mean" else sum(losses) if reduction == "sum" else losses


def _check_reduction(reduction: str, *others: str) -> None:
    if reduction not in (*others, "mean", "sum", "none"):
        known = ", ".join(map(repr, (*others, "mean", "sum")))
        raise ValueError(f"reduction must be {known} or 'none', not {reduction!r}.")


def _check_label_shape(name: str, label: Tensor, x: Tensor, expected: tuple[Dim, ...]) -> None:
    if not same_shape(label.dims, expected):
        raise ValueError(
            f"{name}: an input of shape {x.shape} needs labels of shape {list(expected)}, "
            f"not {label.shape}."
        )


def classes_of(label: Tensor, count: Dim, dtype: DType) -> Tensor:
    """The labels as int64, checked to be among `count` classes. `dtype` is the model's."""
    _check_labels(classes := _integers(label), True, count, dtype)
    return classes


def _integers(label: Tensor) -> Tensor:
    if is_float(label.dtype):
        raise TypeError(
            f"Class labels must be integers, not {label.dtype}. Cast them to int64, or use "
            "cross_entropy with soft_label=True if they are distributions."
        )
    return convert(label, dtypes.int64)


def _check_labels(classes: Tensor, counted: Tensor | bool, count: Dim, dtype: DType) -> None:
    bad = ((classes < 0) | (classes >= size_of(count))) & counted
    message = (
        f"Label {{}} is out of range: there are {count} classes, so a label must be from 0 to "
        f"{count - 1}. Correct the labels, or give the last layer more outputs."
    )
    forbid(bad, classes, message, dtype)


def class_weights_of(name: str, weight: TensorLike, x: Tensor, axis: int) -> Tensor:
    weights = convert(as_tensor(weight), x.dtype)
    if weights.ndim != 1 or not may_equal(weights.dims[0], x.dims[axis]):
        raise ValueError(
            f"{name}: weight needs one entry for each of the {x.dims[axis]} classes, "
            f"but has shape {weights.shape}."
        )
    return reshape_exactly(weights, (x.dims[axis],) + (1,) * (x.ndim - axis - 1))
