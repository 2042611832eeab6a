"""A thread that makes collectives while its worker computes."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future


class CommunicationThread:
    """Runs errands one at a time, in the order in which they were started.

    After one fails, none runs until a wait has raised the error: the peers have stopped there too.
    """

    def __init__(self) -> None:
        self._errands: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]
        self._errands = queue.SimpleQueue()
        self._latest: Future[None] | None = None
        self._failure: Exception | None = None
        self._is_awaited = threading.Event()
        # Not an executor's thread, which a failing worker would wait for before it could exit.
        self._thread = threading.Thread(target=self._serve, name="dpt-courier", daemon=True)
        self._thread.start()

    def start(self, errand: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that waits for the errand."""
        self._latest = done = Future[None]()
        self._errands.put((errand, done))
        return functools.partial(self._wait, done)

    def finish(self) -> None:
        """Wait for every errand, unless the caller is one."""
        if self._latest and not self.is_caller():
            self._wait(self._latest)
            self._latest = None

    def is_caller(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def is_in_the_way(self) -> bool:
        """Whether the caller is an errand, and the worker has its own use for the core."""
        return self.is_caller() and not self._is_awaited.is_set()

    def _wait(self, done: Future[None]) -> None:
        with self._awaited():
            if done.exception() and self._latest:
                self._latest.exception()
                self._latest = self._failure = None
        done.result()

    @contextlib.contextmanager
    def _awaited(self) -> Iterator[None]:
        self._is_awaited.set()
        try:
            yield
        finally:
            self._is_awaited.clear()

    def _serve(self) -> None:
        while True:
            self._run(*self._errands.get())

    def _run(self, errand: Callable[[], None], done: Future[None]) -> None:
        if self._failure is None:
            try:
                errand()
            except Exception as error:  # raised again in the thread that waits
                self._failure = error
        if self._failure is None:
            done.set_result(None)
        else:
            done.set_exception(self._failure)
