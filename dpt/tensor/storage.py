"""Where the elements of a tensor are kept between ops."""

import math
from typing import Protocol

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

    __slots__ = ("__weakref__", "_buffer", "_snapshot", "_stale", "agreed_by", "dtype", "shape")

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._buffer: np.ndarray | None = None
        self._snapshot: np.ndarray | None = None
        self.write(array)

    def read(self) -> np.ndarray:
        if self._snapshot is None:
            self._snapshot = self.buffer().copy()
        return self._snapshot

    def write(self, array: np.ndarray) -> None:
        self._snapshot = array
        self._stale = True
        self.agreed_by: object = None
        """The group of workers that is known to hold this same value."""

    def buffer(self) -> np.ndarray:
        """The current value, for a step to use. Call `changed` before writing to it."""
        if self._buffer is None:
            self._buffer = aligned_empty(self.shape, self.dtype)
        if self._stale:
            self._buffer[...] = self._snapshot
            self._stale = False
        return self._buffer

    def changed(self) -> None:
        self._snapshot = None


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)
