"""Host memory that a stream reads or writes when it gets there, not when it is asked to."""

import ctypes
import functools
import operator
import weakref

from cupy import _blocks, _cards


@functools.cache
def _pointer_type(size):
    """Of a ctypes array, because Python 3.11 has no other way to offer a buffer."""
    return type("PinnedMemoryPointer", (ctypes.c_ubyte * size,), {"size": lambda self: size})


def alloc_pinned_memory(size):
    """CuPy's pool rounds the size up to a power of two, and the buffer shows it."""
    _cards.current()
    size = max(512, 1 << (operator.index(size) - 1).bit_length()) if size else 0
    block = _blocks.Block(size, None)
    pointer = _pointer_type(size).from_buffer(block.bytes)
    pointer.ptr = block.ptr if size else 0
    weakref.finalize(pointer, _free, block).atexit = False
    return pointer


def _free(block):
    block.is_free = True
    block.lease += 1
    block.spoil()
