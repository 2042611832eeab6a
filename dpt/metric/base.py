"""The base class of metrics."""

import abc
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpt.tensor.tensor import Tensor


class Metric(abc.ABC):
    """A measure that is added up batch by batch.

    Update it outside a step, with the step's results. Those are the whole batch's, so every worker
    has the same totals and there is nothing to reduce.

    Example:
        >>> class WorstError(dpt.metric.Metric):
        ...     worst = 0.0
        ...
        ...     def reset(self):
        ...         self.worst = 0.0
        ...
        ...     def update(self, outputs, labels):
        ...         self.worst = max(self.worst, float(np.abs(outputs - labels).max()))
        ...
        ...     def accumulate(self):
        ...         return self.worst
        ...
        ...     def name(self):
        ...         return "worst_error"
        >>> metric = WorstError()
        >>> metric.update(np.array([1.0, 4.0]), np.array([1.5, 2.0]))
        >>> metric.accumulate()
        2.0
    """

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget all batches."""

    @abc.abstractmethod
    def update(self, *args: Any) -> Any:
        """Take in a batch: what `compute` returned for it."""

    @abc.abstractmethod
    def accumulate(self) -> Any:
        """The value for all batches since `reset`, or a list with one for each name."""

    @abc.abstractmethod
    def name(self) -> str | list[str]:
        """What the value is called in logs, or a list of names."""

    def compute(self, *args: Any) -> Any:
        """Turn a batch's outputs and labels into `update`'s arguments; by default, they stay."""
        return args

    def state_dict(self) -> dict[str, Any]:
        """The attributes that are metrics, or that hold only numbers, text and arrays."""
        return {
            name: x.state_dict() if isinstance(x, Metric) else copy.deepcopy(x)
            for name, x in vars(self).items()
            if isinstance(x, Metric) or _is_data(x)
        }

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to the totals that `state_dict` returned."""
        for name, saved in copy.deepcopy(state_dict).items():
            if isinstance(own := getattr(self, name, None), Metric):
                own.set_state_dict(saved)
            elif isinstance(own, dict):  # a file has lost its type, such as Counter
                own.clear()
                own.update(saved)
            else:
                setattr(self, name, saved)


def _is_data(item: object) -> bool:
    if isinstance(item, dict | list | tuple):
        return all(map(_is_data, item.items() if isinstance(item, dict) else item))
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind in "biuf"
    return type(item) in (bool, int, float, str, type(None), Tensor)
