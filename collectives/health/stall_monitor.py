"""The stall monitor: it reports which ranks a long wait is for, and ends one that is too long.

Each rank has a thread that answers questions, so a handshake does no work for this until it drags.
"""

import math
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from collectives import environment
from collectives.handshake import StallError
from collectives.health import recovery, stack_report
from collectives.health.stack_report import DumpTarget
from collectives.health.status_page import IS_BLOCKED, page

_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 1.0
_STAGGER_SECONDS = 0.5
_PRECEDENCE_SECONDS = 6.0
_MOST_RANKS_NAMED = 8
_WAITING = ""
_SILENT = "does not answer"


class SideChannel(Protocol):
    """A path for short messages between ranks, beside their collectives. No call may block."""

    def send(self, rank: int, message: Sequence[Any]) -> None: ...

    def receive(self) -> list[Sequence[Any]]: ...

    def local_ranks(self, rank: int) -> Sequence[int]:
        """The ranks on the host of `rank`."""

    def dump_target(self, rank: int) -> DumpTarget | None:
        """None until that rank has connected."""


class StallMonitor:
    def __init__(self, channel: SideChannel, rank: int, size: int) -> None:
        self._channel, self._rank, self._size = channel, rank, size
        self._timeout = environment.timeout() or math.inf
        self._first_warning = environment.stall_warning()
        self._since: float | None = None
        self._warning = self._first_warning
        self._answers: dict[int, str] = {}
        self._last_asked = (-math.inf, rank)
        self.is_closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="dpt-stall-monitor", daemon=True)

    def start(self) -> DumpTarget:
        self._thread.start()
        return stack_report.dump_target(self._thread)

    def close(self) -> None:
        self.is_closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def keep_waiting(self, is_endless: bool = False) -> None:
        """Call this again and again during a long wait, and `stop_waiting` after it."""
        now, page.words[IS_BLOCKED] = time.monotonic(), True
        if recovery.must_halt():
            self.halt()
        if self._since is None:
            self._since, self._warning = now, self._first_warning
        if is_endless:
            return
        # One rank speaks for all: the others hold back, and keep quiet once it has asked them.
        waited = now - self._since
        overdue = waited - _STAGGER_SECONDS * self._rank.bit_length()
        if overdue > self._timeout:
            asked_at, _ = self._last_asked
            is_anothers_turn = now < asked_at + _PRECEDENCE_SECONDS
            if overdue < self._timeout + _PRECEDENCE_SECONDS and is_anothers_turn:
                return
            # If none is late, the last may only just have come.
            if (late := self._find_late()) or overdue > 2 * self._timeout + _PRECEDENCE_SECONDS:
                report = (
                    f"Rank {self._rank} gave up after waiting {waited:.0f} s (the limit, from "
                    f"--timeout or {environment.TIMEOUT}, is {self._timeout:g} s):"
                    + (late or " the other ranks are waiting too.")
                )
                if recovery.is_prepared():
                    self.halt(report)
                raise StallError(report)
        elif overdue > self._warning:
            is_known = self._last_asked[0] > self._since + self._warning / 2
            self._warning = 2 * max(self._warning, overdue)
            if not is_known and (late := self._find_late()):
                asked_at, asker = self._last_asked
                if asked_at < now or asker > self._rank:
                    sys.stderr.write(f"dpt: rank {self._rank} has waited {waited:.0f} s:{late}\n")

    def stop_waiting(self) -> None:
        if self._since is not None:
            self._since, page.words[IS_BLOCKED] = None, False

    def halt(self, cause: str = "") -> NoReturn:
        """As `recovery.halt`. This thread's polls would have MPI go on with the collective."""
        self.close()
        recovery.halt(cause)

    def _find_late(self) -> str:
        """A line for each rank that is not waiting too."""
        peers = [rank for rank in range(self._size) if rank != self._rank]
        connected = [rank for rank in peers if self._channel.dump_target(rank)]
        answers = self._ask({rank: rank for rank in connected})
        reporters = {
            rank: reporter
            for rank in [rank for rank in connected if rank not in answers][:_MOST_RANKS_NAMED]
            for reporter in self._channel.local_ranks(rank)
            if reporter in answers or reporter == self._rank
        }
        answers = dict.fromkeys(connected, _SILENT) | answers | self._ask(reporters)
        late = [
            f"rank {rank} {answers.get(rank, 'has not reached its first step or collective')}"
            for rank in peers
            if answers.get(rank) != _WAITING
        ]
        if len(late) > _MOST_RANKS_NAMED:
            late[_MOST_RANKS_NAMED:] = [f"and {len(late) - _MOST_RANKS_NAMED} more"]
        return "".join(f"\n  {line}" for line in late)

    def _ask(self, reporters: dict[int, int]) -> dict[int, str]:
        """Ask each rank's reporter about it: the rank itself, or else another on its host."""
        answers = self._answers = {}
        for rank, reporter in reporters.items():
            self._channel.send(reporter, ("where", rank, self._rank))
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not reporters.keys() <= answers.keys() and time.monotonic() < deadline:
            time.sleep(0.01)
        return dict(answers)

    def _serve(self) -> None:
        while not self.is_closing.wait(_POLL_SECONDS):
            for kind, rank, content in self._channel.receive():
                if kind == "where":
                    self._answer(rank, asker=content)
                else:
                    self._answers[rank] = content

    def _answer(self, rank: int, asker: int) -> None:
        if asker != self._rank:
            self._last_asked = (time.monotonic(), asker)
        if rank == self._rank:
            line = stack_report.own_line() if self._since is None else _WAITING
        else:
            target = self._channel.dump_target(rank)
            line = (target and stack_report.line_of(target)) or _SILENT
        self._channel.send(asker, ("here", rank, line))
