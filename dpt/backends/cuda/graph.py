"""A step's calls, recorded once and then launched as one, or in parts between the host's calls."""

import atexit
import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import cupy

from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.temporaries import Temporaries

_captured: "weakref.WeakSet[Graph]" = weakref.WeakSet()


def in_graphs(calls: Iterable[Callable[[], object]]) -> Iterator[Callable[[], object]]:
    """The same work, with a graph for each run of Queued calls.

    A capture cannot end with work left on another stream, so a graph waits for all that it starts.
    """
    joined_early: set[int] = set()
    for is_queued, run in itertools.groupby(calls, lambda call: isinstance(call, Queued)):
        if not is_queued:
            yield from run
            continue
        own = [x for x in run if isinstance(x, Queued) and id(x) not in joined_early]
        reached = set(map(id, own))
        late = [x.join for x in own if x.join and id(x.join) not in reached]
        joined_early.update(map(id, late))
        if own:
            yield Graph([*own, *late])


class Graph:
    """A CUDA graph, recorded at its first run. NCCL needs a collective to be in a graph on all
    ranks or on none, and a rank may make a plan afresh while its peers keep theirs.
    """

    def __init__(self, calls: Sequence[Queued]) -> None:
        self._calls = calls
        self.communicates = any(call.join for call in calls)
        self._graph: cupy.cuda.Graph | None = None

    def __call__(self) -> None:
        self._graph = self._graph or self._capture()
        self._graph.launch(cupy.cuda.get_current_stream())

    def _capture(self) -> "cupy.cuda.Graph":
        for call in self._calls:
            if call.warm_up:
                call.warm_up()
        self._temporaries = Temporaries()
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream, cupy.cuda.using_allocator(self._temporaries.lend), _no_collection():
            stream.begin_capture()
            try:
                for call in self._calls:
                    call()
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
