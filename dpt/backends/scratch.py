"""Scratch memory that kernels share, since a process makes its calls one after another."""

import weakref
from collections.abc import Callable

from dpt.tensor.device import Array


class ScratchPool:
    """A pool of scratch buffers. Each lasts for as long as some call holds it."""

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._by_size: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def of_at_least(self, size: int) -> Array:
        buffer = next((buffer for own, buffer in self._by_size.items() if own >= size), None)
        if buffer is None:
            buffer = self._by_size[size] = self._allocate(size)
        return buffer
