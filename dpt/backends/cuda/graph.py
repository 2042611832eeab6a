"""A step's calls, recorded once and then launched as one."""

import atexit
import contextlib
import gc
import weakref
from collections.abc import Iterator, Sequence

import cupy

from dpt.backends.cuda.kernels import Queued

_captured: "weakref.WeakSet[Graph]" = weakref.WeakSet()
_blocks: "weakref.WeakSet[_Block]" = weakref.WeakSet()


class Graph:
    """A CUDA graph, recorded at its first run. NCCL needs a collective to be in a graph on all
    ranks or on none, and a rank may make a plan afresh while its peers keep theirs.
    """

    def __init__(self, calls: Sequence[Queued]) -> None:
        self._calls = calls
        self._graph: cupy.cuda.Graph | None = None

    def __call__(self) -> None:
        self._graph = self._graph or self._capture()
        self._graph.launch(cupy.cuda.get_current_stream())

    def _capture(self) -> "cupy.cuda.Graph":
        for call in self._calls:
            if call.warm_up:
                call.warm_up()
        self._temporaries = _Temporaries()
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream, cupy.cuda.using_allocator(self._temporaries.lend), _no_collection():
            stream.begin_capture()
            try:
                for call in self._calls:
                    call()
                    self._temporaries.take_back()
            except BaseException:
                # Ending a broken capture fails too, and that error would hide the cause.
                with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
                    stream.end_capture()
                raise
            graph = stream.end_capture()
        _captured.add(self)
        atexit.unregister(_release_all)  # the last handler to be registered is the first to run
        atexit.register(_release_all)
        return graph


def _release_all() -> None:
    """Closing an NCCL communicator blocks for as long as a graph refers to it."""
    for graph in _captured:
        graph._graph = None


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Finalizers wait for the GPU and destroy other graphs, which may spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.memory = size, cupy.get_default_memory_pool().malloc(size)


class _Temporaries:
    """The memory of array kernels, to which a graph goes on writing at every launch.

    It is needed only within one call, so all calls of all graphs share it. A pool of CuPy's will
    not do: when the card is full, it frees blocks whose addresses have been recorded.
    """

    def __init__(self) -> None:
        self._launching = cupy.cuda.get_current_stream()
        self._held: set[_Block] = set()
        self._lent: set[_Block] = set()

    def lend(self, size: int) -> "cupy.cuda.MemoryPointer":
        if fitting := [x for x in _blocks if x.size >= size and x not in self._lent]:
            block = min(fitting, key=lambda x: x.size)
        else:
            with self._launching:  # the pool lends a block only to the stream that first had it
                _blocks.add(block := _Block(size))
        self._held.add(block)
        self._lent.add(block)
        return block.memory

    def take_back(self) -> None:
        self._lent.clear()
