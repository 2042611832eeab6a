"""Connectionist temporal classification: the loss of a labelling over all of its alignments."""

from dpt.control_flow.scan import scan
from dpt.ir.dims import Dim, may_equal
from dpt.nn.layer import Layer
from dpt.ops.activations import log_softmax
from dpt.ops.arithmetic import maximum
from dpt.ops.casting import as_float, coerce, convert, detach, widened
from dpt.ops.checks import forbid
from dpt.ops.creation import full, positions, size_of
from dpt.ops.functions import exp, log
from dpt.ops.lengths import checked_lengths
from dpt.ops.logic import where
from dpt.ops.losses import _check_reduction, reduced
from dpt.ops.reductions import logsumexp
from dpt.ops.selection import take_along_axis
from dpt.ops.shapes import reshape_exactly, transpose, unsqueeze
from dpt.ops.slicing import concat, narrow
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike

_NEVER = -1e30
"""The logarithm of a probability of 0. An infinity would make NaNs of gradients."""


def ctc_loss(
    log_probs: TensorLike,
    labels: TensorLike,
    input_lengths: TensorLike,
    label_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    norm_by_times: bool = False,
) -> Tensor:
    """The connectionist temporal classification loss, for labels that are not aligned with time.

    A sample whose labels cannot fit in its steps has a loss of 0 and no gradient.

    Args:
        log_probs: Scores of shape `[time, batch, classes]`. It takes their `log_softmax` itself.
        labels: Integers of shape `[batch, longest]`, padded with anything.
        input_lengths: Each sample's number of steps, of shape `[batch]`.
        label_lengths: Each sample's number of labels, of shape `[batch]`.
        blank: The class that stands for no label.
        reduction: "none", "sum", or "mean", which first divides each loss by its number of labels,
            or by 1 if it has none.
        norm_by_times: Whether to divide each sample's gradient, but not its loss, by its steps.

    Example:
        >>> scores = dpt.zeros([2, 1, 3])  # three of the nine paths spell [1]
        >>> round(F.ctc_loss(scores, [[1]], [2], [1]).item(), 4)
        1.0986
    """
    _check_reduction(reduction)
    scores, labels = as_float(log_probs), as_tensor(labels)
    if scores.ndim != 3 or labels.ndim != 2 or not may_equal(scores.dims[1], labels.dims[0]):
        raise ValueError(
            "ctc_loss takes log_probs of shape [time, batch, classes] and labels of shape [batch, "
            f"longest], not {scores.shape} and {labels.shape}."
        )
    (steps, rows, classes), dtype = scores.dims, scores.dtype
    frames = checked_lengths(input_lengths, "input_lengths", rows, steps, dtype)
    counts = checked_lengths(label_lengths, "label_lengths", rows, labels.dims[1], dtype)
    states = _with_blanks(_checked_labels(labels, counts, classes, blank, scores), blank)

    is_real = unsqueeze(positions(steps) < unsqueeze(frames, 1), 2)
    log_p = log_softmax(where(is_real, widened(transpose(scores, [1, 0, 2])), 0))
    emissions = maximum(take_along_axis(log_p, unsqueeze(states, 1), 2), _NEVER)
    reached = _forward_variables(emissions, is_real, states != _shifted(states, 2, blank))

    # A path ends on the last label, or on the blank after it.
    behind = unsqueeze(2 * counts, 1) - positions(states.dims[1])
    losses = -logsumexp(where((behind == 0) | (behind == 1), reached, _NEVER), 1)
    losses = where(losses > -_NEVER / 2, 0, losses)
    if norm_by_times:
        value = detach(losses)
        losses = value + (losses - value) / maximum(frames, 1)
    losses = losses / maximum(counts, 1) if reduction == "mean" else losses
    return convert(reduced(losses, reduction), dtype)


def _checked_labels(
    labels: Tensor, counts: Tensor, classes: Dim, blank: int, scores: Tensor
) -> Tensor:
    """With blanks for padding."""
    if labels.dtype.kind not in "iu" and labels.size:
        raise TypeError(f"ctc_loss: labels must be integers, not {labels.dtype}.")
    if blank < 0 or (isinstance(classes, int) and blank >= classes):
        raise ValueError(f"ctc_loss: blank is {blank}, but there are {classes} classes.")
    labels = coerce(labels, dtypes.int64)
    is_real = positions(labels.dims[1]) < unsqueeze(counts, 1)
    bad = is_real & ((labels < 0) | (labels >= size_of(classes)) | (labels == blank))
    message = f"ctc_loss: label {{}} is the blank, or is not one of the {classes} classes."
    forbid(bad, labels, message, scores.dtype)
    return where(is_real & ~bad, labels, blank)


def _with_blanks(labels: Tensor, blank: int) -> Tensor:
    """A blank before each label, and one at the end."""
    rows, longest = labels.dims
    pairs = where(positions(2) == 1, unsqueeze(labels, 2), blank)
    end = full([rows, 1], blank, labels.dtype)
    return concat([reshape_exactly(pairs, (rows, longest * 2)), end], 1)


def _shifted(x: Tensor, places: int, filler: float) -> Tensor:
    padded = concat([full([x.dims[0], places], filler, x.dtype), x], 1)
    return narrow(padded, 1, 0, x.dims[1])


def _forward_variables(emissions: Tensor, is_real: Tensor, may_skip: Tensor) -> Tensor:
    """For each state, the logarithm of the probability of all paths that end there."""

    def step(reached: Tensor, current: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emitted, counts = current
        moved, skipped = (_shifted(reached, places, _NEVER) for places in (1, 2))
        ways = reached, moved, where(may_skip, skipped, _NEVER)
        top = detach(maximum(maximum(*ways[:2]), ways[2]))
        stay, move, skip = (exp(way - top) for way in ways)
        return where(counts, top + log(stay + move + skip) + emitted, reached), None

    start = where(positions(may_skip.dims[1]) == 0, 0, full(may_skip.dims, _NEVER, emissions.dtype))
    return scan(step, start, (emissions, is_real), axis=1)[0]


class CTCLoss(Layer):
    """The connectionist temporal classification loss. `functional.ctc_loss` has the details.

    Args:
        blank: The class that stands for no label.
        reduction: "none", "sum" or "mean".

    Example:
        >>> loss = nn.CTCLoss()(dpt.randn([50, 2, 20]), [[3, 3, 7], [5, 0, 0]], [50, 41], [3, 1])
        >>> loss.shape
        []
    """

    def __init__(self, blank: int = 0, reduction: str = "mean") -> None:
        super().__init__()
        _check_reduction(reduction)
        self.blank, self.reduction = blank, reduction

    def forward(
        self,
        log_probs: TensorLike,
        labels: TensorLike,
        input_lengths: TensorLike,
        label_lengths: TensorLike,
        norm_by_times: bool = False,
    ) -> Tensor:
        """The loss of these scores and labels, as `functional.ctc_loss` takes them."""
        given = log_probs, labels, input_lengths, label_lengths
        return ctc_loss(*given, self.blank, self.reduction, norm_by_times)
