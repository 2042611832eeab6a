"""Measures of a model's quality, the same at any worker count."""

from dpt.metric.base import Metric
from dpt.metric.classification import Accuracy, Auc, Precision, Recall
from dpt.metric.functional import accuracy

__all__ = ["Accuracy", "Auc", "Metric", "Precision", "Recall", "accuracy"]
