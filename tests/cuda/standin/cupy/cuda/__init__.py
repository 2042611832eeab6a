from cupy.cuda import compiler, driver, memory, runtime
from cupy.cuda.device import Device
from cupy.cuda.graph import Graph
from cupy.cuda.memory import MemoryPointer, MemoryPool, UnownedMemory, alloc
from cupy.cuda.memory import _using_allocator as using_allocator
from cupy.cuda.pinned_memory import alloc_pinned_memory
from cupy.cuda.stream import Event, Stream, get_current_stream

__all__ = [
    "Device",
    "Event",
    "Graph",
    "MemoryPointer",
    "MemoryPool",
    "Stream",
    "UnownedMemory",
    "alloc",
    "alloc_pinned_memory",
    "compiler",
    "driver",
    "get_current_stream",
    "is_available",
    "memory",
    "runtime",
    "using_allocator",
]


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
