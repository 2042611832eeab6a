"""Losses that push scores, or distances between embeddings, apart by a margin."""

from collections.abc import Callable

from dpt.ir.dims import same_shape
from dpt.ops.activations import log_sigmoid, relu
from dpt.ops.arithmetic import minimum
from dpt.ops.binary_losses import binary_cross_entropy_with_logits
from dpt.ops.casting import as_double, as_float, as_precise, convert, promote, widened
from dpt.ops.checks import forbid, require_option
from dpt.ops.creation import positions
from dpt.ops.distances import norm
from dpt.ops.functions import sqrt
from dpt.ops.logic import where
from dpt.ops.losses import check_crossing, class_weights_of, classes_of, paired, reduced
from dpt.ops.shapes import reshape_exactly
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


def pairwise_distance(
    x: TensorLike, y: TensorLike, p: float = 2.0, epsilon: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The distance between each row of `x` and the same row of `y`.

    Args:
        x: `[batch, width]` or `[width]`.
        y: Broadcasts with `x`.
        p: Which norm to take of their difference; positive, or inf.
        epsilon: Added to each element of the difference.
        keepdim: Whether the last axis stays, with size 1.

    Example:
        >>> F.pairwise_distance([[0.0, 0.0]], [[3.0, 4.0]], epsilon=0).tolist()
        [5.0]
    """
    a, b = promote(as_precise(x), y, at_least="f")
    return convert(norm(widened(a) - widened(b) + epsilon, p, -1, keepdim), a.dtype)


def margin_ranking_loss(
    input: TensorLike,
    other: TensorLike,
    label: TensorLike,
    margin: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The loss of pairs of scores in the wrong order: `max(0, margin - label * (input - other))`.

    Args:
        input: Scores.
        other: Scores of the same shape.
        label: Of that shape: 1 where `input` should be the higher, and -1 where `other` should.
        margin: The lead that costs nothing.
        reduction: "mean", "sum" or "none".
    """
    x, y = promote(as_precise(input), other, at_least="f")
    check_crossing("margin_ranking_loss", x, y)
    lead, sign = widened(x) - widened(y), as_tensor(label)
    check_crossing("margin_ranking_loss", lead, sign)
    return convert(reduced(relu(margin - convert(sign, lead.dtype) * lead), reduction), x.dtype)


def hinge_embedding_loss(
    input: TensorLike, label: TensorLike, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """The loss of distances: `input` for pairs that are alike, else `max(0, margin - input)`.

    Args:
        input: Distances, of any shape.
        label: Of that shape: 1 for alike and -1 for not.
        margin: The distance beyond which pairs that are not alike cost nothing.
        reduction: "mean", "sum" or "none".
    """
    given, x, y = paired("hinge_embedding_loss", input, label)
    _check_signs("hinge_embedding_loss", y)
    return convert(reduced(where(y == 1, x, relu(margin - x)), reduction), given.dtype)


def soft_margin_loss(input: TensorLike, label: TensorLike, reduction: str = "mean") -> Tensor:
    """The logistic loss, `log(1 + exp(-label * input))`.

    Args:
        input: Scores, of any shape.
        label: Of that shape, and 1 or -1.
        reduction: "mean", "sum" or "none".
    """
    given, x, y = paired("soft_margin_loss", input, label)
    _check_signs("soft_margin_loss", y)
    return convert(reduced(-log_sigmoid(x * y), reduction), given.dtype)


def multi_label_soft_margin_loss(
    input: TensorLike, label: TensorLike, weight: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """Each sample's mean, over its classes, of `binary_cross_entropy_with_logits`.

    Args:
        input: Scores, `[batch, classes]`.
        label: Of that shape: 1 for each class that a sample has, and 0 for the others.
        weight: A factor for each class.
        reduction: "mean", "sum" or "none", over the samples.
    """
    given, x, y = paired("multi_label_soft_margin_loss", input, label)
    losses = binary_cross_entropy_with_logits(x, y, weight, "none").mean(-1)
    return convert(reduced(losses, reduction), given.dtype)


def multi_margin_loss(
    input: TensorLike,
    label: TensorLike,
    p: int = 1,
    margin: float = 1.0,
    weight: TensorLike | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss for several classes.

    Each wrong class adds `max(0, weight[label] * (margin - input[label] + its score)) ** p`, and
    the sum is divided by the number of classes.

    Args:
        input: Scores, `[batch, classes]`.
        label: Integers, `[batch]` or `[batch, 1]`.
        p: The power, usually 1 or 2.
        margin: The lead of the right class that costs nothing.
        weight: A factor for each class, `[classes]`.
        reduction: "mean", "sum" or "none", over the samples.
    """
    given, label = as_float(as_precise(input)), as_tensor(label)
    x, column = widened(given), (*given.dims[:1], 1)
    if x.ndim != 2 or not (same_shape(label.dims, column) or same_shape(label.dims, column[:1])):
        raise ValueError(
            "multi_margin_loss takes scores of [batch, classes] and labels of [batch], not "
            f"{given.shape} and {label.shape}."
        )
    require_option(p >= 1, p, "multi_margin_loss: p must be at least 1, not {}.")
    is_right = classes_of(reshape_exactly(label, column), x.dims[1], x.dtype) == positions(
        x.dims[1]
    )
    shortfalls = margin + (x - where(is_right, x, 0).sum(1, keepdim=True))
    if weight is not None:
        weights = class_weights_of("multi_margin_loss", weight, x, 1)
        shortfalls = shortfalls * where(is_right, weights, 0).sum(1, keepdim=True)
    losses = (relu(where(is_right, 0, shortfalls)) ** p).mean(1)
    return convert(reduced(losses, reduction), given.dtype)


def cosine_embedding_loss(
    input1: TensorLike,
    input2: TensorLike,
    label: TensorLike,
    margin: float = 0,
    reduction: str = "mean",
) -> Tensor:
    """The loss of angles: `1 - cosine` for pairs that are alike, else `max(0, cosine - margin)`.

    Args:
        input1: Embeddings, `[batch, width]` or `[width]`.
        input2: Of the same shape.
        label: `[batch]`, or `[1]` for all: 1 for alike and -1 for not.
        margin: The cosine below which pairs that are not alike cost nothing.
        reduction: "mean", "sum" or "none".
    """
    (given, other), sign = promote(as_precise(input1), input2, at_least="f"), as_tensor(label)
    is_labelled = sign.dims == (1,) or same_shape(sign.dims, given.dims[:-1])
    if given.ndim not in (1, 2) or not (same_shape(given.dims, other.dims) and is_labelled):
        raise ValueError(
            "cosine_embedding_loss takes two inputs of [batch, width] and labels of [batch], not "
            f"{given.shape}, {other.shape} and {sign.shape}."
        )
    _check_signs("cosine_embedding_loss", convert(sign, widened(given).dtype))
    x, y = as_double(given), as_double(other)
    cosine = (x * y).sum(-1) / (sqrt((x * x).sum(-1) + 1e-11) * sqrt((y * y).sum(-1) + 1e-11))
    losses = where(sign == 1, 1 - cosine, relu(cosine - margin))
    return convert(reduced(convert(losses, widened(given).dtype), reduction), given.dtype)


def triplet_margin_loss(
    input: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    margin: float = 1.0,
    p: float = 2,
    epsilon: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The loss of anchors that are not nearer to their positives than to their negatives.

    It is `max(0, distance(input, positive) - distance(input, negative) + margin)`.

    Args:
        input: The anchors, `[batch, width]`.
        positive: Of the same shape.
        negative: Of the same shape.
        margin: How much nearer the positive must be to cost nothing; at least 0.
        p: As in `pairwise_distance`.
        epsilon: As in `pairwise_distance`.
        swap: Whether the negative's distance is to the nearer of the anchor and the positive.
        reduction: "mean", "sum" or "none".

    Example:
        >>> F.triplet_margin_loss([[0.0]], [[2.0]], [[-1.0]], epsilon=0).item()
        2.0
    """

    def distance(x: Tensor, y: Tensor) -> Tensor:
        """In float64, since two of them will be subtracted."""
        return pairwise_distance(as_double(x), as_double(y), p, epsilon)

    triplet = input, positive, negative
    return _triplet_loss("triplet_margin_loss", triplet, distance, margin, swap, reduction)


def triplet_margin_with_distance_loss(
    input: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with a distance of your own.

    Args:
        input: The anchors, `[batch, ...]`.
        positive: Of the same shape.
        negative: Of the same shape.
        distance_function: Takes two of them, and gives `[batch]`. By default `pairwise_distance`.
        margin: How much nearer the positive must be to cost nothing; at least 0.
        swap: Whether the negative's distance is to the nearer of the anchor and the positive.
        reduction: "mean", "sum" or "none".
    """
    if distance_function is None:
        return triplet_margin_loss(
            input, positive, negative, margin, swap=swap, reduction=reduction
        )
    name, triplet = "triplet_margin_with_distance_loss", (input, positive, negative)
    return _triplet_loss(name, triplet, distance_function, margin, swap, reduction)


def _triplet_loss(
    name: str,
    triplet: tuple[TensorLike, ...],
    distance: Callable[[Tensor, Tensor], Tensor],
    margin: float,
    swap: bool,
    reduction: str,
) -> Tensor:
    require_option(margin >= 0, margin, f"{name}: margin must be at least 0, not {{}}.")
    anchor, positive, negative = promote(*map(as_precise, triplet), at_least="f")
    if not (same_shape(anchor.dims, positive.dims) and same_shape(anchor.dims, negative.dims)):
        raise ValueError(
            f"{name}: the three inputs must have one shape, not {anchor.shape}, {positive.shape} "
            f"and {negative.shape}."
        )
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = minimum(far, distance(positive, negative))
    losses = convert(relu(near - far + margin), widened(anchor).dtype)
    return convert(reduced(losses, reduction), anchor.dtype)


def _check_signs(name: str, label: Tensor) -> None:
    """With labels of 0 and 1, these losses would learn nothing from the zeros."""
    message = f"{name}: a label is {{}}, but must be 1 or -1. For 0 and 1, pass 2 * label - 1."
    forbid(label.abs() != 1, label, message, label.dtype)
