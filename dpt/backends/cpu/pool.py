"""Memory for values whose size is found at each run. Fresh pages would cost more than the work."""

import bisect
import math
import mmap
import weakref

import numpy as np

from dpt.ir.op import DType

_SMALLEST_POOLED = 64 * 1024


class _Block(mmap.mmap):
    pool: "Pool"


class _Loan(weakref.ref[np.ndarray]):
    """A block, and the array that has it. Every view of that array keeps it alive."""

    __slots__ = ("block",)
    block: _Block


class Pool:
    """A memory pool with as many blocks as were ever in use at once, each as large as needed."""

    def __init__(self) -> None:
        self._free: list[_Block] = []
        """By size, and then with the one that is likeliest to be in the cache first."""
        self._loans: dict[int, _Loan] = {}
        self._ended: list[_Loan] = []
        """An array may die at any moment, so that only adds to this list."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        nbytes, free = math.prod(shape) * dtype.itemsize, self._free
        if nbytes < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        while self._ended:
            bisect.insort_left(free, self._loans.pop(id(self._ended.pop(0))).block, key=len)
        if (position := bisect.bisect_left(free, nbytes, key=len)) < len(free):
            block = free.pop(position)
        else:  # with capacity to grow, which costs nothing until it is touched
            del free[-1:]
            block = _Block(-1, 2 * nbytes, flags=mmap.MAP_PRIVATE)
            block.pool = self
        array = np.ndarray(shape, dtype, block)
        loan = _Loan(array, self._ended.append)
        loan.block, self._loans[id(loan)] = block, loan
        return array

    def holder_of(self, array: np.ndarray) -> object:
        """What keeps its memory mapped. This pool alone may lend that again in the meantime."""
        block = (array.base if isinstance(array.base, np.ndarray) else array).base
        return block if isinstance(block, _Block) and block.pool is self else array
