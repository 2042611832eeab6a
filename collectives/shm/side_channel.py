"""The side channel of a shm group's stall monitors."""

import contextlib
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

from collectives.health.stack_report import DumpTarget
from collectives.shm.control_block import ControlBlock


class PipeChannel:
    """Each rank has a pipe, whose address it pins to the board."""

    def __init__(self, board: ControlBlock, rank: int) -> None:
        self._board, self._rank = board, rank
        self._inbox, self._slot = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for descriptor in (self._inbox, self._slot):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def announce(self, beacon: DumpTarget) -> None:
        card = [f"/proc/{os.getpid()}/fd/{self._slot}", *beacon]
        self._board.pin_card(self._rank, json.dumps(card).encode())

    def send(self, rank: int, message: Sequence[Any]) -> None:
        if card := self._board.card(rank):
            with contextlib.suppress(OSError):  # it has ended, or reads no more
                slot = os.open(json.loads(card)[0], os.O_WRONLY | os.O_NONBLOCK)
                with open(slot, "wb", buffering=0) as pipe:
                    pipe.write(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Sequence[Any]]:
        try:
            return [json.loads(line) for line in os.read(self._inbox, 2**20).splitlines()]
        except BlockingIOError:
            return []

    def neighbours(self, rank: int) -> Sequence[int]:
        return range(self._board.size)

    def beacon(self, rank: int) -> DumpTarget | None:
        card = self._board.card(rank)
        return tuple(json.loads(card)[1:]) if card else None
