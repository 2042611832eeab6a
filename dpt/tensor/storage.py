"""Where the elements of a tensor are kept between ops."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from dpt.ir.op import DType

ALIGNMENT = 64


class Source(Protocol):
    """Elements that can be read. Nobody may change the array that `read` returns."""

    shape: tuple[int, ...]
    dtype: DType

    def read(self) -> np.ndarray: ...


class Storage:
    """A value that eager code replaces and that compiled steps update in place.

    Steps work on a buffer that never moves. Eager code never sees that buffer, only snapshots of
    it, so nothing that a user holds is overwritten by a later step.
    """

    agreed_by: object = None
    """The group of workers, and the layout, in which all are known to hold this same value."""
    collect: Callable[[], np.ndarray] | None = None
    """While the value is scattered in the workers' parts, the way to get it back."""
    _buffer: np.ndarray | None = None
    _parts: dict[Hashable, "Storage"] | None = None

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._snapshot: np.ndarray | None = array
        self._stale = True

    @classmethod
    def blank(cls, shape: tuple[int, ...], dtype: DType) -> "Storage":
        return cls(np.broadcast_to(np.zeros((), dtype), shape))

    def read(self) -> np.ndarray:
        if self.collect:
            self.write(self.collect())
        if self._snapshot is None:
            self._snapshot = self.buffer().copy()
        return self._snapshot

    def write(self, array: np.ndarray) -> None:
        self._snapshot, self._stale = array, True
        self.agreed_by = self.collect = None

    def buffer(self) -> np.ndarray:
        """The current value, for a step to use. Call `changed` before writing to it."""
        if self._buffer is None:
            self._buffer = aligned_empty(self.shape, self.dtype)
        if self._stale:
            self._buffer[...] = self.read()
            self._stale = False
        return self._buffer

    def changed(self) -> None:
        self._snapshot = None

    def part(self, key: Hashable, shape: tuple[Any, ...] = ()) -> "Storage":
        """Where this worker keeps one shard of the value while it is scattered."""
        self._parts = self._parts or {}
        if key not in self._parts:
            self._parts[key] = Storage.blank(shape, self.dtype)
        return self._parts[key]


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
