"""The registry of live objects that hold training state. Eager code declares it nowhere else."""

import weakref
from typing import TypeVar

T = TypeVar("T")

_live: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def register(item: object) -> None:
    _live[id(item)] = item


def registered(cls: type[T]) -> list[T]:
    """Oldest first."""
    return [item for item in _live.values() if isinstance(item, cls)]
