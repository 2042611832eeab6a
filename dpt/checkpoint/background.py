"""Saves that come by themselves: when one is due, and the thread that writes it."""

import contextlib
import copy
import math
import mmap
import numbers
import operator
import sys
import threading
import time
from collections.abc import Callable

from collectives.health import exits
from dpt.checkpoint import messages


class Interval:
    def __init__(self, minutes: float | None, iterations: int | None) -> None:
        if minutes is None and iterations is None:
            raise TypeError("Say how often, as in save_every(minutes=10) or (iterations=1000).")
        if minutes is not None and not (isinstance(minutes, numbers.Real) and minutes > 0):
            raise ValueError(f"minutes must be a number above 0, not {minutes!r}.")
        if iterations is not None and operator.index(iterations) < 1:
            raise ValueError(f"iterations must be at least 1, not {iterations}.")
        self._seconds, self._iterations = 60 * (minutes or math.inf), iterations or math.inf
        self._thread = threading.current_thread()
        self.restart()

    def restart(self) -> None:
        self._start, self._count = time.monotonic(), 0

    def count_iteration(self) -> bool:
        """Returns whether a save is due."""
        if threading.current_thread() is not self._thread:
            raise RuntimeError(
                "The training loader is read by another thread than the one that called "
                "save_every, so a save could fall in the middle of a step. Call save_every, read "
                "the loader and train in one thread; the loader reads ahead by itself."
            )
        self._count += 1
        return self._count >= self._iterations or time.monotonic() - self._start >= self._seconds


class SnapshotMemory:
    """Fresh pages take ten times as long to fill as used ones, so one block serves every save."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None

    def take(self, nbytes: int) -> mmap.mmap:
        if self._block is None or len(self._block) < nbytes:
            self._block = None
            try:
                self._block = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            except OSError as error:
                raise MemoryError from error
        return self._block

    def offer_back(self) -> None:
        """The system takes the pages only if it runs short. Their contents are lost either way."""
        with contextlib.suppress(AttributeError, OSError):  # Python or Linux may be too old for it
            if self._block is not None:
                self._block.madvise(mmap.MADV_FREE)
                return
        self._block = None


class Write(threading.Thread):
    """Python waits for it at exit. Its warnings and its error are kept for `report`."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(name="dpt-checkpoint", daemon=False)
        self._work: Callable[[], object] | None = work
        self._warnings: list[str] = []
        self._error: Exception | None = None
        self.start()

    def run(self) -> None:
        work, self._work = self._work, None  # its snapshot must not outlive it
        assert work
        try:
            with messages.held_in(self._warnings):
                work()
        except Exception as error:
            self._error = copy.copy(error)  # nor stay alive in a traceback
            self._error.add_note("This was a checkpoint that save_every wrote in the background.")
            _unreported.append(self._error)

    def report(self) -> None:
        self.join()
        if self._error:
            _unreported.remove(self._error)
            raise self._error
        for message in self._warnings:
            messages.warn(message)


_unreported: list[Exception] = []


def wait_for_writes() -> None:
    """Of any Checkpointer, since several may have one folder."""
    for thread in threading.enumerate():
        if isinstance(thread, Write):
            thread.join()


def _report_at_exit() -> None:
    for error in _unreported:
        print(f"dpt: the last periodic checkpoint was not saved: {error}", file=sys.stderr)


exits.at_exit(_report_at_exit)
