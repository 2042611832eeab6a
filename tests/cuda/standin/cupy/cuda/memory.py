"""Device memory. As in CuPy, a pool reuses a block at once, for the stream that first had it."""

import collections
import contextlib
import operator
import threading
import weakref

from cupy import _blocks, _cards, _work, standin
from cupy.cuda import runtime
from cupy.cuda.stream import _current_queue, get_current_stream

_UNIT = 512
_claimed = collections.Counter()


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,}).")


def _rounded(size):
    return -(-size // _UNIT) * _UNIT


def _unclaimed(device):
    return standin.card_bytes() - _claimed[device]


class _Memory:
    def __init__(self, block):
        self._block, self.device_id = block, _cards.current()
        self.ptr, self.size = (block.ptr, _rounded(block.size)) if block else (0, 0)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self._block, self._owner = _blocks.device_span(ptr, size)[0], owner
        self.ptr, self.size, self.device_id = ptr, size, self._block.device


class MemoryPointer:
    def __init__(self, mem, offset):
        assert mem.ptr or not offset
        self.mem, self.ptr, self.device_id = mem, mem.ptr + operator.index(offset), mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    __radd__ = __add__

    def __sub__(self, offset):
        return self + -offset

    def copy_from_device_async(self, src, size, stream=None):
        stream = stream or get_current_stream()
        runtime.memcpyAsync(self.ptr, src.ptr, size, runtime.memcpyDeviceToDevice, stream.ptr)

    def copy_from_host_async(self, mem, size, stream=None):
        stream = _for_transfer(stream, "H2D")
        runtime.memcpyAsync(self.ptr, _address(mem), size, runtime.memcpyHostToDevice, stream.ptr)

    def copy_to_host_async(self, mem, size, stream=None):
        stream = _for_transfer(stream, "D2H")
        runtime.memcpyAsync(_address(mem), self.ptr, size, runtime.memcpyDeviceToHost, stream.ptr)

    def memset_async(self, value, size, stream=None):
        runtime.memsetAsync(self.ptr, value, size, (stream or get_current_stream()).ptr)


def _address(mem):
    return mem if isinstance(mem, int) else mem.value


def _for_transfer(stream, direction):
    stream = stream or get_current_stream()
    if stream.is_capturing():
        raise RuntimeError(
            f"the current stream is capturing, so {direction} transfers are disallowed"
        )
    return stream


class MemoryPool:
    def __init__(self, allocator=None):
        self._free = collections.defaultdict(list)
        self._used = 0
        weakref.finalize(self, _release_all, self._free).atexit = False

    def malloc(self, size):
        if not operator.index(size):
            return MemoryPointer(_Memory(None), 0)
        queue, device = _current_queue(), _cards.current()
        with _work.lock:
            spare = self._free[device, queue.ptr, size]
            block = spare.pop() if spare else self._claim(size, device)
            block.is_free = False
            self._used += _rounded(size)
        memory = _Memory(block)
        weakref.finalize(memory, _give_back, weakref.ref(self), block, queue).atexit = False
        return MemoryPointer(memory, 0)

    def _claim(self, size, device):
        if _rounded(size) > _unclaimed(device):
            self.free_all_blocks()
        if _rounded(size) > _unclaimed(device):
            raise OutOfMemoryError(_rounded(size), self.total_bytes())
        standin.counts["allocations"] += 1
        _claimed[device] += _rounded(size)
        return _blocks.Block(size, device)

    def free_all_blocks(self, stream=None):
        _release_all(self._free)

    def used_bytes(self):
        return self._used

    def free_bytes(self):
        return sum(_rounded(key[-1]) * len(spare) for key, spare in list(self._free.items()))

    def total_bytes(self):
        return self._used + self.free_bytes()


def _give_back(pool_reference, block, queue):
    with _work.lock:
        block.is_free = True
        if (pool := pool_reference()) is None:
            _release(block)
            return
        pool._used -= _rounded(block.size)
        pool._free[block.device, queue.ptr, block.size].append(block)
        if pool is _default_pool:  # anyone may get it next
            block.lease += 1
        if queue.capture:
            return
        # The stream's next work could overwrite it, whatever other streams still do with it.
        if queue.last.done:
            block.spoil()
        else:
            queue.last = _work.Task(block.spoil, [queue.last])


def _release(block):
    block.lease += 1
    _claimed[block.device] -= _rounded(block.size)


def _release_all(free):
    with _work.lock:
        while free:
            for block in free.popitem()[1]:
                _release(block)


_default_pool = MemoryPool()
_thread = threading.local()


def alloc(size):
    return (getattr(_thread, "allocator", None) or _default_pool.malloc)(size)


@contextlib.contextmanager
def _using_allocator(allocator=None):
    outer = getattr(_thread, "allocator", None)
    _thread.allocator = allocator or (lambda size: MemoryPool().malloc(size))
    try:
        yield
    finally:
        _thread.allocator = outer
