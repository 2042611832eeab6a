"""Sorts a call's arguments into what is fed at run time and what selects a trace."""

import enum
from collections import OrderedDict
from typing import Any

import numpy as np

from dpt.runtime.feeds import Feed, ShardedBatch, feed_of
from dpt.runtime.nesting import is_named_tuple
from dpt.tensor import dtypes
from dpt.tensor.foreign import as_array, is_array
from dpt.tensor.mode import mode
from dpt.tensor.ragged import Ragged, is_ragged
from dpt.tensor.tensor import Tensor

_BY_VALUE = (bool, int, str, bytes, type(None), range, enum.Enum, np.generic, np.dtype)


class Identity:
    """An argument that selects a trace by being the very same object, such as a model."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item


class Arguments:
    """A call's arguments. Its signature also has the modes that shape a trace."""

    def __init__(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.positional, self.keywords = positional, keywords
        self.feeds: list[Feed] = []
        self.sources: list[Any] = []
        """The argument behind each feed. They come in the order of `map_leaves`."""
        self.objects: list[object] = []
        given = self._sort(positional), self._sort(keywords) if keywords else None
        self.signature = given, mode.grad_enabled, mode.precision, dtypes.as_dtype(None)

    def _sort(self, item: Any) -> tuple[Any, ...] | Identity:
        kind = type(item)
        if kind is list and is_ragged(item):
            ragged = Ragged.of(item)
            self.sources.append(item)
            self.feeds.append(ragged)
            return Ragged, ragged.shape, ragged.dtype
        if kind is tuple or kind is list or is_named_tuple(item):
            return kind, *[self._sort(part) for part in item]
        if kind is dict or kind is OrderedDict:
            return kind, *[(key, self._sort(part)) for key, part in item.items()]
        if not is_fed(item):
            if isinstance(item, _BY_VALUE):
                return kind, item
            self.objects.append(item)
            return Identity(item)
        self.sources.append(item)
        if isinstance(item, Tensor):
            feed = feed_of(item)
            self.feeds.append(feed)
            placement = feed.placement if isinstance(feed, ShardedBatch) else type(feed)
            return feed.shape, feed.dtype, item._strength, item._stop_gradient, placement
        array = as_array(item)
        self.feeds.append(array)
        return array.shape, array.dtype, is_array(item)


def is_fed(item: object) -> bool:
    """Tensors with a life of their own, such as parameters, are captured and not fed."""
    if isinstance(item, Tensor):
        is_fresh = item._stop_gradient or (item._origin is None and item._grad is None)
        return is_fresh and not item.persistable
    return is_array(item) or isinstance(item, float | np.floating) or is_ragged(item)
