"""The side channel of a shm group: a pipe for each rank, named in the control block."""

import contextlib
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

from collectives.health.stack_report import DumpTarget
from collectives.shm.control_block import ControlBlock


class PipeChannel:
    def __init__(self, block: ControlBlock, rank: int) -> None:
        self._block, self._rank = block, rank
        self._inbox, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for descriptor in (self._inbox, self._writer):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def announce(self, target: DumpTarget) -> None:
        endpoint = [f"/proc/{os.getpid()}/fd/{self._writer}", *target]
        self._block.set_endpoint(self._rank, json.dumps(endpoint).encode())

    def send(self, rank: int, message: Sequence[Any]) -> None:
        if endpoint := self._block.endpoint(rank):
            with contextlib.suppress(OSError):  # it has ended, or reads no more
                writer = os.open(json.loads(endpoint)[0], os.O_WRONLY | os.O_NONBLOCK)
                with open(writer, "wb", buffering=0) as pipe:
                    pipe.write(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Sequence[Any]]:
        try:
            return [json.loads(line) for line in os.read(self._inbox, 2**20).splitlines()]
        except BlockingIOError:
            return []

    def local_ranks(self, rank: int) -> Sequence[int]:
        return range(self._block.size)

    def dump_target(self, rank: int) -> DumpTarget | None:
        endpoint = self._block.endpoint(rank)
        return tuple(json.loads(endpoint)[1:]) if endpoint else None
