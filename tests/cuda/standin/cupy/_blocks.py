"""Every allocation, so that a bare address can be checked."""

import bisect
import ctypes
import mmap
import weakref

import numpy as np

from cupy import _cards, _work
from cupy._cards import CUDARuntimeError
from cupy.standin import Misuse

GARBAGE = 0xFF  # NaN in every float type
_MARGIN = 512

_starts = []
_blocks = weakref.WeakValueDictionary()
_libc = ctypes.CDLL(None)


class Block:
    """Memory of one device, or pinned memory if `device` is None, between two margins."""

    def __init__(self, size, device):
        self.size, self.device = size, device
        # Not from the heap, which may lie so low that its addresses look like sizes.
        memory, start = mmap.mmap(-1, size + 3 * _MARGIN, mmap.MAP_PRIVATE), _MARGIN
        self._whole = np.frombuffer(memory, np.uint8)
        self._whole.fill(GARBAGE)
        self.bytes = self._whole[start : start + size]
        self._margins = self._whole[:start], self._whole[start + size :]
        self.ptr = self._whole.ctypes.data + start
        self.is_free = False
        self.lease = 0
        """Changes when a graph that uses this block may no longer rely on it."""
        with _work.lock:
            low = bisect.bisect_left(_starts, self.ptr - start)
            high = bisect.bisect_left(_starts, self.ptr - start + len(self._whole))
            _starts[low:high] = [self.ptr]
            _blocks[self.ptr] = self

    def spoil(self):
        self.bytes.fill(GARBAGE)

    def check_margins(self):
        if any(margin.min() != GARBAGE for margin in self._margins):
            for margin in self._margins:
                margin.fill(GARBAGE)
            raise CUDARuntimeError(
                700, f"a kernel wrote outside an allocation of {self.size} bytes"
            )


def find(ptr):
    """The block in use that holds `ptr`, or None if it is ordinary host memory."""
    with _work.lock:
        place = bisect.bisect_right(_starts, ptr)
        block = _blocks.get(_starts[place - 1]) if place else None
    if block is None or ptr > block.ptr + block.size:
        return None
    if block.is_free:
        raise Misuse(f"The memory at {ptr:#x} has been freed.")
    if block.device not in (None, _cards.current()):
        raise Misuse(f"The memory is on device {block.device}, not {_cards.current()}.")
    return block


def span(ptr, size):
    """The block, or None, and the bytes."""
    block = find(ptr)
    if block is None:
        if not is_mapped(ptr) or not is_mapped(ptr + size - 1):
            raise CUDARuntimeError(1, f"there are no {size} bytes of memory at {ptr:#x}")
        return None, np.frombuffer((ctypes.c_ubyte * size).from_address(ptr), np.uint8)
    start = ptr - block.ptr
    if start + size > block.size:
        raise CUDARuntimeError(1, f"bytes {start} to {start + size} exceed the {block.size} there")
    return block, block.bytes[start : start + size]


def device_span(ptr, size):
    block, memory = span(ptr, size)
    if not is_on_device(block):
        raise CUDARuntimeError(1, f"{ptr:#x} is not device memory")
    return block, memory


def is_on_device(block):
    return block is not None and block.device is not None


def is_mapped(ptr):
    page = ctypes.c_void_p(ptr - ptr % mmap.PAGESIZE)
    return 0 < ptr < 2**56 and _libc.msync(page, ctypes.c_size_t(1), 1) == 0
