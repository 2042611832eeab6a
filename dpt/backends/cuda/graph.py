"""A step's calls, recorded once and then launched as one."""

from collections.abc import Sequence

import cupy

from dpt.backends.cuda.kernels import Queued


class Graph:
    """It is recorded at its first run. NCCL needs a collective to be in a graph on all ranks or on
    none, and a rank may make a plan afresh while its peers keep theirs.
    """

    def __init__(self, calls: Sequence[Queued]) -> None:
        self._calls = calls
        # A graph goes on writing to the temporaries of array kernels, so they are lent to no one.
        self._temporaries = cupy.cuda.MemoryPool()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._graph: cupy.cuda.Graph | None = None

    def __call__(self) -> None:
        self._graph = self._graph or self._capture()
        self._graph.launch(cupy.cuda.get_current_stream())

    def _capture(self) -> "cupy.cuda.Graph":
        with self._stream, cupy.cuda.using_allocator(self._temporaries.malloc):
            self._stream.begin_capture()
            try:
                for call in self._calls:
                    call()
            finally:
                graph = self._stream.end_capture()
        return graph
