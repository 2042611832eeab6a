"""The watchdog: it ends a process whose GPU waits in vain, because NCCL has no time limit.

The main thread may be blocked inside CUDA, where no exception can reach it. On a broken card any
CUDA call may hang, so one thread polls the GPU, and another, which never calls CUDA, keeps time.
Some of CuPy's calls hold the interpreter lock, so an alarm stands behind both.
"""

import contextlib
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from collectives import environment, gpus
from collectives.health import exits
from collectives.nccl.alarm import Alarm
from collectives.nccl.local_peers import LocalPeers

DEFAULT_TIMEOUT = 30 * 60.0

_POLL_SECONDS = 0.05
_LONGEST_TICK_SECONDS = 1.0  # in a longer one the process stood still, and so did the poller
_GRACE_SECONDS = 2.0  # for what a departed rank has sent, and for its own report of the cause
_CLOSING_SECONDS = 3.0
_ALARM_DELAY_SECONDS = 5.0
_DONE, _NOT_READY = 0, 600


@dataclass
class _Wait:
    event: Any
    """CuPy's, or None for a call in which the host itself waits."""
    what: str
    exchange: int
    warn_after: float
    seconds: float = 0.0
    """Since it became the oldest: time spent behind other work does not count."""
    peer_left_at: float | None = None


class Watchdog:
    def __init__(self, rank: int, peers: LocalPeers) -> None:
        self.comm: Any = None
        """CuPy's NCCL communicator, once there is one."""
        self._rank, self._peers = rank, peers
        self._runtime = gpus.load_cupy().cuda.runtime
        self._timeout = environment.timeout() or DEFAULT_TIMEOUT
        self._first_warning = environment.stall_warning()
        self._waits: dict[int, _Wait] = {}
        self._exchanges = 0
        self._lock = threading.Lock()
        self._alarm = Alarm()
        self._is_stopping = threading.Event()
        # Closing NCCL can hang, so a thread does it. It starts now: at exit, none may start.
        self._closing: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closer = _start("dpt-nccl-closer", self._close_when_asked)
        self._poller = _start("dpt-nccl-poller", self._poll)
        _start("dpt-nccl-timer", self._keep_time)
        exits.at_exit(self._leave)

    def watch(self, event: Any, what: str, ends_exchange: bool = True) -> None:
        """An event that is recorded and watched again starts afresh.

        All ranks must end the same number of exchanges, however many events each has in one.
        """
        with self._lock:
            self._waits.pop(id(event), None)
            self._waits[id(event)] = _Wait(event, what, self._exchanges, self._first_warning)
            self._exchanges += ends_exchange
            self._reset_alarm()

    @contextlib.contextmanager
    def watching(self, what: str) -> Iterator[None]:
        """For an exchange in which the host itself waits."""
        self.watch(None, what)
        try:
            yield
        finally:
            with self._lock:
                del self._waits[id(None)]

    def hold_if_failing(self) -> None:
        """An abort ends a collective with rubbish for a result, on which nothing may be built."""
        with self._lock:
            pass

    def _oldest(self) -> _Wait | None:
        with self._lock:
            return next(iter(self._waits.values()), None)

    # The poller.

    def _poll(self) -> None:
        gpus.select()  # a new thread starts on GPU 0
        while not self._is_stopping.wait(_POLL_SECONDS):
            while (wait := self._oldest()) and self._has_ended(wait):
                with self._lock:
                    if self._waits.get(id(wait.event)) is wait:
                        del self._waits[id(wait.event)]
            if wait and self.comm:  # with no wait, an error means that a peer has finished first
                self._ask_nccl(wait)

    def _ask_nccl(self, wait: _Wait) -> None:
        try:
            self.comm.check_async_error()
        except (RuntimeError, KeyError) as error:  # CuPy lacks the names of newer statuses
            self._fail(f"NCCL failed in {wait.what} ({error}). NCCL_DEBUG=WARN says more.")

    def _has_ended(self, wait: _Wait) -> bool:
        """`Event.done` would take a fault for work that is not done yet."""
        status = self._runtime.eventQuery(wait.event.ptr) if wait.event else _NOT_READY
        if status not in (_DONE, _NOT_READY):
            self._fail(
                f"This worker's GPU failed in or before {wait.what} "
                f"({self._runtime.CUDARuntimeError(status)}). `compute-sanitizer` finds a faulty "
                "kernel, and `nvidia-smi -q` a faulty card."
            )
        return bool(status == _DONE)

    # The timer.

    def _keep_time(self) -> None:
        last_tick = time.monotonic()
        while not self._is_stopping.wait(_POLL_SECONDS):
            tick = time.monotonic() - last_tick
            last_tick += tick
            with self._lock:
                self._reset_alarm()
            if wait := self._oldest():
                wait.seconds += min(tick, _LONGEST_TICK_SECONDS)
                self._check(wait)

    def _reset_alarm(self) -> None:
        self._alarm.set(self._timeout + _ALARM_DELAY_SECONDS if self._waits else math.inf)

    def _check(self, wait: _Wait) -> None:
        if (absent := self._peers.absent_from(wait.exchange)) is not None:
            wait.peer_left_at = wait.peer_left_at or wait.seconds
            if wait.seconds - wait.peer_left_at > _GRACE_SECONDS:
                self._fail(
                    f"Rank {absent} left the job while this GPU waits for it in {wait.what}. "
                    "Every worker must run the same number of steps and collectives."
                )
        if wait.seconds > self._timeout:
            self._fail(
                f"Gave up on {wait.what} after {wait.seconds:.0f} s (the limit, from "
                f"{environment.TIMEOUT}, is {self._timeout:g} s). A worker is stuck, or a GPU or "
                "the network has failed; NCCL_DEBUG=WARN says more."
            )
        if wait.seconds > wait.warn_after:
            wait.warn_after *= 2
            self._say(f"The GPU has waited {wait.seconds:.0f} s for its peers in {wait.what}.")

    # The end.

    def _say(self, message: str) -> None:
        sys.stderr.write(f"dpt: rank {self._rank}: {message}\n")
        sys.stderr.flush()

    def _fail(self, message: str) -> NoReturn:
        self._lock.acquire()
        try:
            self._alarm.set(_ALARM_DELAY_SECONDS)
            self._say(message)
            sys.stdout.flush()
            self._close("abort")
        finally:
            os._exit(1)

    def _close(self, method: str) -> None:
        if self.comm:
            self._closing.put(getattr(self.comm, method))
            self._closer.join(_CLOSING_SECONDS)

    def _close_when_asked(self) -> None:
        gpus.select()
        self._closing.get()()

    def _leave(self) -> None:
        has_failed = hasattr(sys, "last_value")  # an uncaught exception
        while not has_failed and self._oldest():  # peers still need this rank's part
            time.sleep(0.001)
        self._is_stopping.set()
        with self._lock:  # the alarm must not cut the remaining exit handlers short
            self._waits.clear()
            self._reset_alarm()
        self._poller.join(_CLOSING_SECONDS)
        self._peers.leave(0 if has_failed else self._exchanges)
        self._close("abort" if has_failed else "destroy")


def _start(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
