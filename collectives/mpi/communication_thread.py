"""The communication thread, which runs collectives while its worker computes."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future


class CommunicationThread:
    """A thread that runs tasks one at a time, in the order in which they were submitted.

    After one fails, none runs until a wait has raised the error: the peers have stopped there too.
    """

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]()
        self._latest: Future[None] | None = None
        self._failure: Exception | None = None
        self._is_awaited = False
        # Not an executor's thread, which a failing worker would wait for before it could exit.
        self._thread = threading.Thread(target=self._serve, name="dpt-communication", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that waits for the task."""
        self._latest = done = Future[None]()
        self._tasks.put((task, done))
        return functools.partial(self._wait, done)

    def finish(self) -> None:
        """Wait for every task, unless the caller is one."""
        if self._latest and not self.is_current():
            self._wait(self._latest)
            self._latest = None

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def is_overlapping(self) -> bool:
        """Whether the caller is a task, and the worker has its own use for the core."""
        return self.is_current() and not self._is_awaited

    def _wait(self, done: Future[None]) -> None:
        self._is_awaited = True
        try:
            if done.exception() and self._latest:
                self._latest.exception()
                self._latest = self._failure = None
        finally:
            self._is_awaited = False
        done.result()

    def _serve(self) -> None:
        while True:
            self._run(*self._tasks.get())

    def _run(self, task: Callable[[], None], done: Future[None]) -> None:
        try:
            if self._failure:
                raise self._failure
            task()
        except Exception as error:  # raised again in the thread that waits
            self._failure = error
            done.set_exception(error)
        else:
            done.set_result(None)
