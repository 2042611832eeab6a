"""The base class of metrics."""

import abc
import copy
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

import numpy as np

from dpt.tensor.tensor import Tensor

_SET = "members of a set"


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
        """The attributes that hold only numbers, text, arrays and metrics, in any containers."""
        return {name: _saved(x) for name, x in vars(self).items() if _is_data(x)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to the totals that `state_dict` returned."""
        for name, saved in state_dict.items():
            setattr(self, name, _restored(saved, getattr(self, name, None)))


def _is_data(item: object) -> bool:
    if isinstance(item, dict | list | tuple | set | deque):
        return all(map(_is_data, item.items() if isinstance(item, dict) else item))
    if isinstance(item, np.ndarray | np.generic) and not isinstance(item, str):
        return item.dtype.kind in "biuf"
    return isinstance(item, Metric | str) or type(item) in (bool, int, float, type(None), Tensor)


def _saved(item: Any) -> Any:
    """A copy that a file can hold."""
    if isinstance(item, Metric):
        return item.state_dict()
    if isinstance(item, dict):
        return {key: _saved(x) for key, x in item.items()}
    if isinstance(item, set):
        return {_SET: list(item)}
    if isinstance(item, list | deque):
        return list(map(_saved, item))
    return tuple(map(_saved, item)) if type(item) is tuple else copy.deepcopy(item)


def _restored(saved: Any, own: Any) -> Any:
    """`own` is what is there now. It knows what a file loses, such as that a dict is a Counter."""
    if isinstance(own, Metric):
        own.set_state_dict(saved)
        return own
    if isinstance(saved, dict) and _SET in saved:
        return set(saved[_SET])
    if isinstance(saved, dict):
        own = own if isinstance(own, dict) else {}
        parts = {key: _restored(x, _part_of(own, key)) for key, x in saved.items()}
        own.clear()
        own.update(parts)
        return own
    if type(saved) in (list, tuple):
        owns = chain(own if isinstance(own, list | tuple) else (), repeat(None))
        items = type(saved)(map(_restored, saved, owns))
        return deque(items, own.maxlen) if isinstance(own, deque) else items
    return copy.deepcopy(saved)


def _part_of(own: dict[Any, Any], key: object) -> Any:
    return own[key] if isinstance(own, defaultdict) else own.get(key)
