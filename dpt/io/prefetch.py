"""Reads batches in threads, ahead of the loop that takes them."""

import contextlib
import functools
import queue
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

from dpt.io.generators import GlobalState
from dpt.io.reading import Reader
from dpt.ops.random import _counter

D = TypeVar("D")
T = TypeVar("T")

GRACE_SECONDS = 2.0
"""How long a loop that is left waits for reads in progress. One of them may never return."""

_RECHECKS = frozenset(4**power for power in range(16))


class _Order(NamedTuple):
    drawn: Future[Any]
    batch: Future[Any]
    is_ahead: bool


def prefetched(
    read: Callable[[D], T],
    reader: Reader,
    draws: Iterator[D],
    threads: int,
    ahead: int,
    is_stream: bool,
) -> Generator[T, None, None]:
    """`map(read, draws)`, of which `ahead` results are in the making while the caller has one.

    A stream is drawn from in one thread of its own. A sampler is quick and may well use global
    randomness, so it stays in the caller's. Samples that use it are read while the caller waits.
    """
    drawer, readers, randomness = _Threads(int(is_stream)), _Threads(threads), reader.randomness

    def read_drawn(drawn: Future[D | None], is_ahead: bool) -> T | None:
        with reader.ahead() if is_ahead else contextlib.nullcontext():
            return None if (draw := drawn.result()) is None else read(draw)

    def order(is_ahead: bool, drawn: Future[D | None] | None = None) -> _Order:
        drawn = drawn or drawer.submit(functools.partial(next, draws, None))
        return _Order(
            drawn, readers.submit(functools.partial(read_drawn, drawn, is_ahead)), is_ahead
        )

    try:
        before = GlobalState.now(), _counter._storage().read().item()
        batch = order(is_ahead=False).batch.result()
        state, doubtful = GlobalState.now(), 0
        stream_draws = is_stream and (state, _counter._storage().read().item()) != before
        if stream_draws or randomness.uses_globals:
            ahead = 0
            _warn_of_global_draws("")
        pending = deque(order(is_ahead=True) for _ in range(ahead))
        while batch is not None:
            yield batch
            if ahead or not pending:
                pending.append(order(is_ahead=bool(ahead)))
            (due := pending.popleft()).batch.exception()
            if ahead and state != (state := GlobalState.now()):
                # The loop drew, or a sample did, which only reading them again can tell. A loop
                # that draws does so all the time, so that is done ever more rarely.
                randomness.unexplained_draws += 1
                if randomness.unexplained_draws in _RECHECKS:
                    doubtful = len(pending) + 1
            if due.is_ahead and (doubtful > 0 or randomness.uses_globals):
                wait([x.batch for x in pending if x.drawn.done()])
                (due := order(False, due.drawn)).batch.exception()
                doubtful -= 1
            if ahead and randomness.uses_globals:
                ahead = 0
                _warn_of_global_draws("They began late, so the loop's own draws have shifted. ")
            batch = due.batch.result()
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


def _warn_of_global_draws(consequence: str) -> None:
    warnings.warn(
        "The loader does not read ahead, because its samples draw from a global random generator, "
        f"which the training loop shares. {consequence}Use the transform's `rng`.",
        RuntimeWarning,
        stacklevel=1,
    )
