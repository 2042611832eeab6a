"""Measures that keep no state. In a step they are those of the whole batch."""

from dpt.ir.dims import same_shape
from dpt.ir.kinds import is_float
from dpt.ops.casting import coerce
from dpt.ops.creation import size_of
from dpt.ops.reductions import argmax, sum
from dpt.ops.selection import topk
from dpt.ops.shapes import reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


def accuracy(input: TensorLike, label: TensorLike, k: int = 1) -> Tensor:
    """The share of rows whose label is among their `k` highest scores, as a float32.

    Args:
        input: Scores, [rows, classes].
        label: Integers, [rows] or [rows, 1]. One that names no class, such as -100, is a miss.
        k: How many of the highest scores count.

    Example:
        >>> dpt.metric.accuracy([[0.1, 0.9], [0.8, 0.2]], [1, 1]).item()
        0.5
    """
    scores, label = as_tensor(input), as_tensor(label)
    column = (*scores.dims[:1], 1)
    fits = scores.ndim == 2 and label.ndim and same_shape(label.dims, column[: label.ndim])
    if not fits or is_float(label.dtype):
        raise ValueError(
            "accuracy takes scores of shape [rows, classes] and an integer label for each row, "
            f"not shape {scores.shape} and {label.dtype} labels of shape {label.shape}."
        )
    if scores.dims[1] == 1:
        raise ValueError(
            f"accuracy needs a score for each class, but shape {scores.shape} has one column. For "
            "a yes-or-no score, take the mean of (score > threshold) == label."
        )
    hits = hits_among_best(scores, reshape_exactly(label, column), k)
    # The cast makes the workers add up their counts, not their rounded shares of the mean.
    # As floats, the counts travel with the gradients and need no collective of their own.
    count = coerce(sum(hits), dtypes.int64)
    return coerce(count, dtypes.float32) / size_of(scores.dims[0])


def hits_among_best(scores: Tensor, labels: Tensor, k: int) -> Tensor:
    """For each of the `k` highest scores on the last axis, 1 if it is the label's and else 0."""
    best = argmax(scores, -1, keepdim=True) if k == 1 else topk(scores, k)[1]
    return coerce(best == labels, dtypes.float32)
