"""The result of an elementwise op in eager code, before it has been computed.

Elements never change where they lie, so such an op can wait until its result is wanted. By then it
has often become part of a longer expression, which takes one pass over memory.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from dpt.ir.op import DType

_MOST_WAITING = 32
_latest: deque[weakref.ref[Any]] = deque()


class Pending:  # no ABC, whose isinstance would slow every eager op
    """An array on the host. It has its strides already, so waiting changes no later choice."""

    source = ""
    array: np.ndarray | None = None
    """Once it has been computed."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> None:
        self.shape, self.dtype, self.strides = shape, dtype, strides
        self.ndim, self.size = len(shape), math.prod(shape)

    def finish(self) -> np.ndarray:
        raise NotImplementedError

    def shrink(self) -> None:
        """Finish, if waiting keeps more memory alive."""
        raise NotImplementedError


def finished(array: Any) -> Any:
    return array.finish() if isinstance(array, Pending) else array


def limit_wait(storage: Any) -> None:
    """For a storage that was just given a Pending. One that is kept unread must not cost more."""
    _latest.append(weakref.ref(storage))
    if len(_latest) > _MOST_WAITING:
        oldest = getattr(_latest.popleft()(), "deferred", None)
        if isinstance(oldest, Pending):
            oldest.shrink()
