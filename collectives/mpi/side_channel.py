"""The side channel of an MPI group: messages on an MPI communicator of their own."""

import collections
from collections.abc import Sequence
from typing import Any

from collectives.health.stack_report import DumpTarget


class MpiChannel:
    def __init__(self, world: Any, host: Any) -> None:
        """`host` is the communicator of the ranks that share this one's host."""
        self._comm = world.Dup()
        self._hosts: list[int] = world.allgather(host.bcast(world.rank))
        self._world = world
        self._targets: list[DumpTarget | None] = []
        self._sending: list[Any] = []
        self._addressees: list[int] = []
        self._received = 0

    def announce(self, target: DumpTarget | None) -> None:
        self._targets = self._world.allgather(target)

    def close(self) -> None:
        """All ranks must call this. MPI complains of any message that is left unread."""
        sent = collections.Counter(self._addressees)
        expected = sum(self._world.alltoall([sent[rank] for rank in range(self._world.size)]))
        while self._received < expected or self._sending:
            self.receive()

    def send(self, rank: int, message: Sequence[Any]) -> None:
        self._addressees.append(rank)  # two threads send, and a count could lose one
        self._sending.append(self._comm.isend(message, rank))

    def receive(self) -> list[Sequence[Any]]:
        for request in list(self._sending):
            if request.Test():
                self._sending.remove(request)
        # A probe that finds nothing may have been the one to fetch a message, so it takes two.
        messages = [m.recv() for _ in range(2) for m in iter(self._comm.improbe, None)]
        self._received += len(messages)
        return messages

    def local_ranks(self, rank: int) -> Sequence[int]:
        return [peer for peer, host in enumerate(self._hosts) if host == self._hosts[rank]]

    def dump_target(self, rank: int) -> DumpTarget | None:
        return self._targets[rank] if self._targets else None
