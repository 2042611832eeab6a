"""How ranks' questions about a stall travel: through pipes on one host, or through MPI."""

import collections
import contextlib
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

from collectives.board import Board
from collectives.whereabouts import Beacon


class PipePost:
    """Each rank has a pipe, whose address it pins to the board."""

    def __init__(self, board: Board, rank: int) -> None:
        self._board, self._rank = board, rank
        self._inbox, self._slot = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for descriptor in (self._inbox, self._slot):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def announce(self, beacon: Beacon) -> None:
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

    def beacon(self, rank: int) -> Beacon | None:
        card = self._board.card(rank)
        return tuple(json.loads(card)[1:]) if card else None


class MpiPost:
    def __init__(self, world: Any, host: Any) -> None:
        """`host` is the communicator of the ranks that share this one's host."""
        self._line = world.Dup()
        self._hosts: list[int] = world.allgather(host.bcast(world.rank))
        self._world = world
        self._beacons: list[Beacon | None] = []
        self._sending: list[Any] = []
        self._addressees: list[int] = []
        self._received = 0

    def announce(self, beacon: Beacon | None) -> None:
        self._beacons = self._world.allgather(beacon)

    def close(self) -> None:
        """All ranks must call this. MPI complains of any message that is left unread."""
        sent = collections.Counter(self._addressees)
        expected = sum(self._world.alltoall([sent[rank] for rank in range(self._world.size)]))
        while self._received < expected or self._sending:
            self.receive()

    def send(self, rank: int, message: Sequence[Any]) -> None:
        self._addressees.append(rank)  # two threads send, and a count could lose one
        self._sending.append(self._line.isend(message, rank))

    def receive(self) -> list[Sequence[Any]]:
        for request in list(self._sending):
            if request.Test():
                self._sending.remove(request)
        # A probe that finds nothing may have been the one to fetch a message, so it takes two.
        messages = [m.recv() for _ in range(2) for m in iter(self._line.improbe, None)]
        self._received += len(messages)
        return messages

    def neighbours(self, rank: int) -> Sequence[int]:
        return [peer for peer, host in enumerate(self._hosts) if host == self._hosts[rank]]

    def beacon(self, rank: int) -> Beacon | None:
        return self._beacons[rank] if self._beacons else None
