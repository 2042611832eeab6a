"""Working memory that kernels share, since a process makes its calls one after another."""

import weakref
from collections.abc import Callable

from dpt.tensor.device import Array


class Rooms:
    """A room lasts for as long as some call holds it."""

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._by_size: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def of_at_least(self, size: int) -> Array:
        room = next((room for own, room in self._by_size.items() if own >= size), None)
        if room is None:
            room = self._by_size[size] = self._allocate(size)
        return room
