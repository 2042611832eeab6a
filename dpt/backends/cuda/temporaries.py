"""The memory of array kernels in a graph, which goes on writing to it at every launch."""

import weakref

import cupy

_ALIGNMENT = 512


class _Block:
    """Memory that is lent out in pieces."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, cupy.get_default_memory_pool().malloc(size)
        self.loans: weakref.WeakSet[_Loan] = weakref.WeakSet()

    def gaps(self) -> list[tuple[int, int]]:
        """The size and the offset of each part that is free."""
        taken = sorted((loan.start, loan.stop) for loan in self.loans)
        starts = [0, *(stop for _, stop in taken)]
        stops = [*(start for start, _ in taken), self.size]
        return [(stop - start, start) for start, stop in zip(starts, stops, strict=True)]


class _Loan:
    """A piece of a block. It lasts for as long as an array uses it."""

    def __init__(self, block: _Block, start: int, size: int) -> None:
        self.block, self.start, self.stop = block, start, start + size
        block.loans.add(self)


_blocks: weakref.WeakSet[_Block] = weakref.WeakSet()


class Temporaries:
    """One graph's allocator. All graphs run on one stream, so they reuse what any has let go of.

    A pool of CuPy's will not do: when the card is full, it frees blocks whose addresses have been
    recorded.
    """

    def __init__(self) -> None:
        self._launching = cupy.cuda.get_current_stream()
        self._held: set[_Block] = set()

    def lend(self, size: int) -> "cupy.cuda.MemoryPointer":
        if not size:
            return cupy.get_default_memory_pool().malloc(0)
        loan = self._loan(size + -size % _ALIGNMENT)
        self._held.add(loan.block)
        whole = loan.block.memory
        piece = cupy.cuda.UnownedMemory(whole.ptr + loan.start, size, loan, whole.device_id)
        return cupy.cuda.MemoryPointer(piece, 0)

    def _loan(self, size: int) -> _Loan:
        gaps = [(gap, at, x) for x in _blocks for gap, at in x.gaps() if gap >= size]
        if gaps:
            _, start, block = min(gaps, key=lambda gap: gap[0])
            return _Loan(block, start, size)
        with self._launching:  # the pool lends a block only to the stream that first had it
            _blocks.add(block := _Block(size))
        return _Loan(block, 0, size)
