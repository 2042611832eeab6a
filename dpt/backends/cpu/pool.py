"""Memory for values whose size is found at each run. Fresh pages would cost more than the work."""

import math
import mmap
import weakref
from dataclasses import dataclass

import numpy as np

from dpt.ir.op import DType

_SMALLEST_POOLED = 64 * 1024


@dataclass(eq=False)
class _Block:
    memory: mmap.mmap
    user: weakref.ref[np.ndarray]
    """Every view of that array keeps it alive."""


class Pool:
    """A memory pool with as many blocks as were ever in use at once, each as large as needed."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        free = sorted((b for b in self._blocks if b.user() is None), key=lambda b: len(b.memory))
        block = next((b for b in free if len(b.memory) >= nbytes), free[-1] if free else None)
        if block is not None:
            self._blocks.remove(block)
        if block is not None and len(block.memory) >= nbytes:
            memory = block.memory
        else:  # with capacity to grow, which costs nothing until it is touched
            memory = mmap.mmap(-1, 2 * nbytes, flags=mmap.MAP_PRIVATE)
        array = np.ndarray(shape, dtype, memory)
        self._blocks.append(_Block(memory, weakref.ref(array)))
        return array
