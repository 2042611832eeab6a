"""Metrics for classifiers. They keep whole counts, so the size of a batch does not matter."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import same_shape
from dpt.ir.kinds import is_float
from dpt.metric.base import Metric
from dpt.metric.functional import hits_among_best
from dpt.ops.checks import forbid
from dpt.ops.reductions import argmax
from dpt.ops.shapes import unsqueeze
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


class Accuracy(Metric):
    """The share of samples whose label is among their `k` highest scores.

    Args:
        topk: Each `k` to count for.
        name: Its name in logs, `"acc"` by default. With a `k` above 1, each name ends as `_top5`.

    Example:
        >>> metric = dpt.metric.Accuracy()
        >>> metric.update(metric.compute(np.array([[0.1, 0.9], [0.8, 0.2]]), np.array([1, 1])))
        0.5
        >>> metric.accumulate()
        0.5
    """

    def __init__(self, topk: Sequence[int] = (1,), name: str | None = None) -> None:
        if np.ndim(topk) != 1 or not len(topk) or min(map(operator.index, topk)) < 1:
            raise ValueError(f"topk must list numbers of at least 1, as (1, 5) does, not {topk!r}.")
        self.topk, self._name = tuple(topk), name or "acc"
        self.reset()

    def reset(self) -> None:
        """Forget all batches."""
        self.total = [0] * len(self.topk)
        self.count = [0] * len(self.topk)

    def compute(self, pred: TensorLike, label: TensorLike, *args: Any) -> Tensor:
        """Mark where each sample's label comes among its highest scores. It may run in a step.

        Args:
            pred: Scores, `[..., classes]`.
            label: Class numbers, `[...]` or `[..., 1]`, or one-hot rows, `[..., classes]`.
            *args: Further labels, which are not used.

        Returns:
            Zeros and ones, `[..., max(topk)]`, for `update`.
        """
        scores, labels = as_tensor(pred), as_tensor(label)
        if scores.ndim < 2 or scores.shape[-1] < 2:
            raise ValueError(
                f"Accuracy needs a score for each of two or more classes, not shape {scores.shape}."
                " For a yes-or-no probability p, give it concat([1 - p, p], -1)."
            )
        *rows, classes = scores.dims
        if same_shape(labels.dims, scores.dims):
            labels = argmax(labels, -1, keepdim=True)
        elif same_shape(labels.dims, tuple(rows)):
            labels = unsqueeze(labels, -1)
        elif not same_shape(labels.dims, (*rows, 1)):
            raise ValueError(
                f"Accuracy takes scores with the classes last, so shape {scores.shape} needs "
                f"labels of shape {scores.shape[:-1]}, not {labels.shape}."
            )
        k = min(max(self.topk), operator.index(classes))  # type: ignore[arg-type]
        labels = labels if is_float(labels.dtype) else labels.astype("int64")
        message = (
            "Label {} names none of the classes that are scored, so it would count as a miss. To "
            "leave such samples out, pass scores[kept] and labels[kept]."
        )
        forbid((labels < 0) | (labels >= classes), labels, message, scores.dtype)
        return hits_among_best(scores, labels, k)

    def update(self, correct: TensorLike, *args: Any) -> float | list[float]:
        """Take in what `compute` returned, and return that batch's own accuracy."""
        hits = np.asarray(correct)
        if args or hits.ndim < 2 or np.count_nonzero(hits) != np.count_nonzero(hits == 1):
            raise ValueError(
                "Accuracy's update takes one array, the result of compute(pred, label)."
            )
        samples = math.prod(hits.shape[:-1])
        counts = [int(np.count_nonzero(hits[..., :k])) for k in self.topk]
        self.total = [before + count for before, count in zip(self.total, counts, strict=True)]
        self.count = [before + samples for before in self.count]
        return _one_or_list([_share(count, samples) for count in counts])

    def accumulate(self) -> float | list[float]:
        """The accuracy since `reset`, or a list with one for each `k`."""
        return _one_or_list(list(map(_share, self.total, self.count)))

    def name(self) -> list[str]:
        """A name for each `k`."""
        return [self._name] if self.topk == (1,) else [f"{self._name}_top{k}" for k in self.topk]


class Precision(Metric):
    """Of the samples with a probability of at least 0.5, the share whose label is 1.

    Args:
        name: Its name in logs.

    Example:
        >>> metric = dpt.metric.Precision()
        >>> metric.update(np.array([0.9, 0.7, 0.2]), np.array([1, 0, 1]))
        >>> metric.accumulate()
        0.5
    """

    def __init__(self, name: str = "precision") -> None:
        self._name = name
        self.reset()

    def update(self, preds: TensorLike, labels: TensorLike) -> None:
        """Take in a probability and a label of 0 or 1 for each sample."""
        probabilities, is_positive = _binary("Precision", preds, labels)
        chosen = is_positive[probabilities >= 0.5]
        self.tp += int(chosen.sum())
        self.fp += int((~chosen).sum())

    def reset(self) -> None:
        """Forget all batches."""
        self.tp = 0
        self.fp = 0

    def accumulate(self) -> float:
        """The precision since `reset`, or 0 if no sample was called positive."""
        return _share(self.tp, self.tp + self.fp)

    def name(self) -> str:
        """Its name in logs."""
        return self._name


class Recall(Metric):
    """Of the samples whose label is 1, the share with a probability above 0.5.

    Args:
        name: Its name in logs.

    Example:
        >>> metric = dpt.metric.Recall()
        >>> metric.update(np.array([0.9, 0.7, 0.2]), np.array([1, 0, 1]))
        >>> metric.accumulate()
        0.5
    """

    def __init__(self, name: str = "recall") -> None:
        self._name = name
        self.reset()

    def update(self, preds: TensorLike, labels: TensorLike) -> None:
        """Take in a probability and a label of 0 or 1 for each sample."""
        probabilities, is_positive = _binary("Recall", preds, labels)
        found = probabilities[is_positive] > 0.5
        self.tp += int(found.sum())
        self.fn += int((~found).sum())

    def reset(self) -> None:
        """Forget all batches."""
        self.tp = 0
        self.fn = 0

    def accumulate(self) -> float:
        """The recall since `reset`, or 0 if no label was 1."""
        return _share(self.tp, self.tp + self.fn)

    def name(self) -> str:
        """Its name in logs."""
        return self._name


class Auc(Metric):
    """The area under the ROC curve: how often a positive sample scores above a negative one.

    Args:
        curve: Only `"ROC"`.
        num_thresholds: Into how many equal bins the probabilities fall. A tie in one counts half.
        name: Its name in logs.

    Example:
        >>> metric = dpt.metric.Auc()
        >>> metric.update(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1]))
        >>> metric.accumulate()
        0.75
    """

    def __init__(self, curve: str = "ROC", num_thresholds: int = 4095, name: str = "auc") -> None:
        if curve != "ROC":
            raise ValueError(f"Auc has only the curve 'ROC', not {curve!r}.")
        if operator.index(num_thresholds) < 1:
            raise ValueError(f"num_thresholds must be at least 1, not {num_thresholds}.")
        self._num_thresholds, self._name = num_thresholds, name
        self.reset()

    def update(self, preds: TensorLike, labels: TensorLike) -> None:
        """Take in a batch.

        Args:
            preds: The probabilities of both classes, `[samples, 2]`, or that of class 1 alone.
            labels: 0 or 1 for each sample.
        """
        preds, labels = np.asarray(preds), np.asarray(labels)
        if preds.shape == (labels.size, 2):
            preds = preds[:, 1]
        probabilities, is_positive = _binary("Auc", preds, labels)
        bins = (probabilities * self._num_thresholds).astype(np.intp)
        np.add.at(self._counts, (is_positive.astype(np.intp), bins), 1)

    def reset(self) -> None:
        """Forget all batches."""
        self._counts = np.zeros((2, self._num_thresholds + 1), np.int64)

    def accumulate(self) -> float:
        """The area since `reset`, or 0 if either class has not been seen."""
        negatives, positives = self._counts.astype(np.float64)
        beaten = negatives.cumsum() - negatives / 2
        return _share((positives * beaten).sum(), positives.sum() * negatives.sum())

    def name(self) -> str:
        """Its name in logs."""
        return self._name


def _binary(metric: str, preds: TensorLike, labels: TensorLike) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's probability, and whether its label is 1."""
    preds, labels = np.asarray(preds), np.asarray(labels)
    if preds.squeeze().shape != labels.squeeze().shape:
        raise ValueError(
            f"{metric} takes one probability for each label, not shape {list(preds.shape)} for "
            f"labels of shape {list(labels.shape)}."
        )
    preds, labels = preds.ravel().astype(np.float64), labels.ravel()
    if (outside := preds[~((preds >= 0) & (preds <= 1))]).size:
        raise ValueError(
            f"{metric} takes probabilities from 0 to 1, but got {outside[0]:g}. "
            + ("Training may have diverged." if np.isnan(outside[0]) else "Apply a sigmoid first.")
        )
    if (others := labels[(labels != 0) & (labels != 1)]).size:
        raise ValueError(f"{metric} takes labels of 0 or 1, but got {others[0]}.")
    return preds, labels == 1


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def _one_or_list(values: list[float]) -> float | list[float]:
    return values[0] if len(values) == 1 else values
