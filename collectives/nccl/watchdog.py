"""The watchdog: it ends a process whose GPU waits in vain, because NCCL has no time limit.

The main thread may be blocked inside CUDA, where no exception can reach it.
"""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from collectives import environment, gpus
from collectives.health import exits
from collectives.nccl.local_peers import LocalPeers

DEFAULT_TIMEOUT = 30 * 60.0

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for what a departed rank has sent, and for its own report of the cause
_CLOSING_SECONDS = 3.0


@dataclass
class _Wait:
    event: Any
    what: str
    number: int
    warn_after: float
    since: float | None = None
    """When it became the oldest: time spent behind other work does not count."""
    peer_left_at: float | None = None


class Watchdog:
    def __init__(self, rank: int, peers: LocalPeers) -> None:
        self.comm: Any = None
        """CuPy's NCCL communicator, once there is one."""
        self._rank, self._peers = rank, peers
        self._timeout = environment.timeout() or DEFAULT_TIMEOUT
        self._first_warning = environment.stall_warning()
        self._waits: dict[int, _Wait] = {}
        self._watched = 0
        self._lock = threading.Lock()
        self._is_stopping = threading.Event()
        # Closing NCCL can hang, so a thread does it. It starts now: at exit, none may start.
        self._closing: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closer = _start("dpt-nccl-closer", lambda: self._closing.get()())
        self._poller = _start("dpt-nccl-watchdog", self._poll)
        exits.at_exit(self._leave)

    def watch(self, event: Any, what: str) -> None:
        """An event that is recorded and watched again starts afresh."""
        with self._lock:
            self._waits.pop(id(event), None)
            self._waits[id(event)] = _Wait(event, what, self._watched, self._first_warning)
            self._watched += 1

    def hold_if_failing(self) -> None:
        """An abort ends a collective with rubbish for a result, on which nothing may be built."""
        with self._lock:
            pass

    def _poll(self) -> None:
        while not self._is_stopping.wait(_POLL_SECONDS):
            wait = self._oldest()
            try:
                if self.comm:
                    self.comm.check_async_error()
            except (RuntimeError, KeyError) as error:  # CuPy lacks the names of newer statuses
                if wait:  # else a peer has merely finished first
                    self._fail(f"NCCL failed in {wait.what} ({error}). NCCL_DEBUG=WARN says more.")
            if wait:
                self._check(wait, time.monotonic())

    def _oldest(self) -> _Wait | None:
        with self._lock:
            waits = list(self._waits.values())
        for wait in waits:
            if not wait.event.done:
                return wait
            with self._lock:
                if self._waits.get(id(wait.event)) is wait:
                    del self._waits[id(wait.event)]
        return None

    def _check(self, wait: _Wait, now: float) -> None:
        wait.since = wait.since or now
        waited = now - wait.since
        if (absent := self._peers.absent_from(wait.number)) is not None:
            wait.peer_left_at = wait.peer_left_at or now
            if now - wait.peer_left_at > _GRACE_SECONDS:
                self._fail(
                    f"Rank {absent} left the job while this GPU waits for it in {wait.what}. "
                    "Every worker must run the same number of steps and collectives."
                )
        if waited > self._timeout:
            self._fail(
                f"Gave up on {wait.what} after {waited:.0f} s (the limit, from "
                f"{environment.TIMEOUT}, is {self._timeout:g} s). A worker is stuck, or a GPU or "
                "the network has failed; NCCL_DEBUG=WARN says more."
            )
        if waited > wait.warn_after:
            wait.warn_after *= 2
            self._say(f"The GPU has waited {waited:.0f} s for its peers in {wait.what}.")

    def _say(self, message: str) -> None:
        sys.stderr.write(f"dpt: rank {self._rank}: {message}\n")
        sys.stderr.flush()

    def _fail(self, message: str) -> NoReturn:
        self._lock.acquire()
        try:
            self._say(message)
            sys.stdout.flush()
            self._close("abort")
        finally:
            os._exit(1)

    def _close(self, method: str) -> None:
        if self.comm:
            self._closing.put(getattr(self.comm, method))
            self._closer.join(_CLOSING_SECONDS)

    def _leave(self) -> None:
        has_failed = hasattr(sys, "last_value")  # an uncaught exception
        while not has_failed and self._oldest():  # peers still need this rank's part
            time.sleep(0.001)
        self._is_stopping.set()
        self._poller.join()
        self._peers.leave(0 if has_failed else self._watched)
        self._close("abort" if has_failed else "destroy")


def _start(name: str, work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        gpus.select()  # a new thread starts on GPU 0
        work()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread
