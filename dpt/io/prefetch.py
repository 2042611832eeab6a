"""Reads batches in threads, ahead of the loop that takes them."""

import functools
import pickle
import queue
import random
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from dpt.ops.random import _counter

D = TypeVar("D")
T = TypeVar("T")

GRACE_SECONDS = 2.0
"""How long a loop that is left waits for reads in progress. One of them may never return."""


def prefetched(
    read: Callable[[D], T], draws: Iterator[D], threads: int, ahead: int, is_stream: bool
) -> Generator[T, None, None]:
    """`map(read, draws)`, of which `ahead` results are in the making while the caller has one.

    A stream is drawn from in one thread of its own. A sampler is quick and may well use global
    randomness, so it stays in the caller's.
    """
    drawer, readers = _Threads(int(is_stream)), _Threads(threads)

    def read_drawn(drawn: Future[D | None]) -> T | None:
        return None if (draw := drawn.result()) is None else read(draw)

    def draw_next() -> Future[D | None]:
        return drawer.submit(functools.partial(next, draws, None))

    def order(drawn: Future[D | None]) -> Future[T | None]:
        return readers.submit(functools.partial(read_drawn, drawn))

    try:
        # The caller waits for the first batch, so whatever changes meanwhile is the reading's work.
        sampled = None if is_stream else draw_next()
        before = _global_randomness()
        batch = order(sampled or draw_next()).result()
        if _global_randomness() != before:
            ahead = 0
            warnings.warn(
                "The loader does not read ahead, because its samples draw from a global random "
                "generator, which the training loop shares. Use the generator that `transform` is "
                "given.",
                RuntimeWarning,
                stacklevel=1,
            )
        pending = deque(order(draw_next()) for _ in range(ahead))
        while batch is not None:
            yield batch
            pending.append(order(draw_next()))
            batch = pending.popleft().result()
    finally:
        deadline = time.monotonic() + GRACE_SECONDS
        for pool in (drawer, readers):
            pool.stop()
        for pool in (drawer, readers):
            pool.wait(deadline)


class _Threads:
    """Daemons, as Python waits for a ThreadPoolExecutor at exit. With none, work runs at once."""

    def __init__(self, count: int) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._work, self._is_stopped = queue.SimpleQueue(), False
        self._threads = [
            threading.Thread(target=self._serve, name="dpt-loader", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if self._threads:
            self._work.put((future, work))
        else:
            _settle(future, work, Exception)  # Ctrl-C does not wait for its batch
        return future

    def stop(self) -> None:
        self._is_stopped = True
        for _ in self._threads:
            self._work.put(None)

    def wait(self, deadline: float) -> None:
        for thread in self._threads:
            # The garbage collector may end a loop from any thread, or once daemons are frozen.
            if thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        for future, work in iter(self._work.get, None):
            if self._is_stopped:
                future.cancel()
            else:
                _settle(future, work, BaseException)


def _settle(future: Future[T], work: Callable[[], T], deferred: type[BaseException]) -> None:
    try:
        future.set_result(work())
    except deferred as error:  # raised again, with its traceback, when its batch is due
        future.set_exception(error)


def _global_randomness() -> bytes:
    states = random.getstate(), np.random.get_state(legacy=False), _counter._storage().read().item()
    return pickle.dumps(states)
