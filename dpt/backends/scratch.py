"""Scratch memory that kernels share, since a process makes its calls one after another."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator

from dpt.tensor.device import Array

_is_private = contextvars.ContextVar("is_private", default=False)


class ScratchPool:
    """A pool of scratch buffers. Each lasts for as long as some call holds it."""

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._by_size: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def of_at_least(self, size: int) -> Array:
        if _is_private.get():
            return self._allocate(size)
        buffer = next((buffer for own, buffer in self._by_size.items() if own >= size), None)
        if buffer is None:
            buffer = self._by_size[size] = self._allocate(size)
        return buffer


@contextlib.contextmanager
def private_scratch() -> Iterator[None]:
    """For preparing a call that may run beside others, as those of eager code in threads do."""
    token = _is_private.set(True)
    try:
        yield
    finally:
        _is_private.reset(token)
