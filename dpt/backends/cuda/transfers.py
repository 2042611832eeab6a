"""Asynchronous transfers: feeds to the GPU, and the outcome of checks back."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cupy
import numpy as np
from cupy.cuda import runtime

from dpt.backends import exchange
from dpt.backends.cuda import kernels
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.loops import axis_words
from dpt.backends.strides import axes_of
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.program import Operation
from dpt.tensor.device import Array

STEPS_AHEAD = 2
"""How far the host may run ahead of the GPU."""
_LEAST_OVERLAPPED_BYTES = 2**18
"""Fewer cross the bus in about the time that the calls for a second stream would take."""


class _Pinned(NamedTuple):
    """Host memory that the GPU copies to or from on its own."""

    memory: np.ndarray
    copied: cupy.cuda.Event

    @classmethod
    def of(cls, nbytes: int) -> "_Pinned":
        memory = np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
        return cls(memory, cupy.cuda.Event(disable_timing=True))

    def copy(self, target: int, source: int, direction: int) -> None:
        stream = cupy.cuda.get_current_stream()
        runtime.memcpyAsync(target, source, self.memory.nbytes, direction, stream.ptr)
        self.copied.record(stream)

    def upload(self, target: int) -> None:
        self.copy(target, self.memory.ctypes.data, runtime.memcpyHostToDevice)

    def wait(self) -> None:
        if not self.copied.done:
            self.copied.synchronize()


class _Landing:
    """Device memory that feeds reach on a stream of their own, while the step before still runs.

    They cannot go straight to their places, which that step may be using for other values.
    """

    def __init__(self) -> None:
        self._memory = cupy.empty(0, np.uint8)
        self._copying = cupy.cuda.Stream(non_blocking=True)
        self._vacated = cupy.cuda.Event(disable_timing=True)

    def pass_on(self, pinned: _Pinned, target: int) -> None:
        stream, nbytes = cupy.cuda.get_current_stream(), pinned.memory.nbytes
        if nbytes > self._memory.nbytes:
            self._memory = cupy.empty(nbytes, np.uint8)
            self._vacated.record(stream)  # by whatever the pool last lent it to
        with self._copying:
            self._copying.wait_event(self._vacated)
            pinned.upload(landing := self._memory.data.ptr)
        stream.wait_event(pinned.copied)
        runtime.memcpyAsync(target, landing, nbytes, runtime.memcpyDeviceToDevice, stream.ptr)
        self._vacated.record(stream)


_landing = functools.cache(_Landing)


class FeedUpload:
    """The upload of a step's feeds. They lie side by side in planned memory, so one copy does."""

    def __init__(self, targets: Sequence[Array]) -> None:
        self._targets = targets
        filled = [target for target in targets if target.size]
        self._start = min((x.data.ptr for x in filled), default=0)
        nbytes = max((x.data.ptr + x.nbytes for x in filled), default=0) - self._start
        self._stages = [self._stage(nbytes) for _ in range(STEPS_AHEAD if nbytes else 0)]
        self._turns = itertools.cycle(self._stages)
        # CuPy would lend the memory out again. A __del__ could find the events already destroyed.
        weakref.finalize(self, _await_copies, [pinned for pinned, _ in self._stages]).atexit = False

    def _stage(self, nbytes: int) -> tuple[_Pinned, list[np.ndarray]]:
        pinned = _Pinned.of(nbytes)
        offsets = [x.data.ptr - self._start if x.size else 0 for x in self._targets]
        pairs = zip(self._targets, offsets, strict=True)
        return pinned, [np.ndarray(x.shape, x.dtype, pinned.memory, at) for x, at in pairs]

    def __call__(self, sources: Sequence[Array]) -> None:
        if not self._stages:
            return
        if any(isinstance(source, np.ndarray) for source in sources):
            self._upload(sources)
        for source, target in zip(sources, self._targets, strict=True):
            if not isinstance(source, np.ndarray):
                target[...] = source

    def _upload(self, sources: Sequence[Array]) -> None:
        pinned, views = next(self._turns)
        pinned.wait()
        for source, view in zip(sources, views, strict=True):
            if isinstance(source, np.ndarray):
                view[...] = source
        if pinned.memory.nbytes >= _LEAST_OVERLAPPED_BYTES:
            _landing().pass_on(pinned, self._start)
        else:
            pinned.upload(self._start)


def _await_copies(stages: Sequence[_Pinned]) -> None:
    for pinned in stages:
        pinned.wait()


class Report:
    """The `Report` of checks.cu: which check of a run failed first, and on what."""

    def __init__(self) -> None:
        self._words = cupy.zeros(3, np.int64)
        self.address: int = self._words.data.ptr
        self._checks: list[Operation] = []

    @staticmethod
    def can_note(check: Operation) -> bool:
        """A report can hold one element, but not a row of text."""
        _, bad, values = check.inputs[:3]
        return bad.shape == values.shape and len(bad.shape) <= MOST_AXES

    def clear(self) -> Queued:
        return Queued(lambda: self._words.fill(0))

    def note(self, check: Operation, failures: Array, bad: Array, values: Array) -> Queued:
        if check not in self._checks:
            self._checks.append(check)
        words = [self.address, failures.data.ptr, failures.itemsize == 8]
        words += [self._checks.index(check) + 1, bad.size, values.itemsize]
        words += [bad.data.ptr, values.data.ptr]
        words += axis_words(axes_of(bad.shape, [bad, values]), MOST_AXES, 2)
        kernel, arguments = kernels.from_file("checks.cu", "note_failure"), (kernels.struct(words),)
        return Queued(lambda: kernel((1,), (1,), arguments))

    def send(self) -> Callable[[], None]:
        """Start its way to the host. The function waits for it, and raises if a check failed."""
        pinned = _Pinned.of(self._words.nbytes)
        pinned.copy(pinned.memory.ctypes.data, self.address, runtime.memcpyDeviceToHost)

        def wait() -> None:
            pinned.wait()
            number, has_culprit, _ = pinned.memory.view(np.int64)
            if number:
                check = self._checks[number - 1]
                culprit = pinned.memory[16:].view(check.inputs[2].dtype)[:1]
                elsewhere = np.array(["(in another worker's rows)"])
                exchange.fail(check, np.ones(()), culprit if has_culprit else elsewhere)

        return wait
