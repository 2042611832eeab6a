"""The other workers on this host, and which have left. NCCL itself may never notice."""

import contextlib
import os
import socket
import struct

from collectives.communicator import Communicator
from collectives.health.stack_report import process_state
from collectives.segment import Segment, map_segment

_EXIT_MARK = struct.Struct("q")  # 0 while the rank takes part


class LocalPeers:
    def __init__(self, group: Communicator) -> None:
        segment, here = Segment(_EXIT_MARK.size), socket.gethostname()
        self._own = map_segment(segment.address)
        self._others = {}
        peers = group.all_gather_object((here, os.getpid(), segment.address))
        for rank, (host, pid, address) in enumerate(peers):
            if host == here and rank != group.rank:
                with contextlib.suppress(OSError):  # it is in another container
                    self._others[rank] = pid, map_segment(address)
        group.barrier()
        segment.close()

    def leave(self, finished: int) -> None:
        """Say that this rank did its part in the first `finished` exchanges, and no more."""
        _EXIT_MARK.pack_into(self._own, 0, 1 + finished)

    def absent_from(self, exchange: int) -> int | None:
        """A rank that left without doing its part in that exchange. They are counted from 0."""
        for rank, (pid, memory) in self._others.items():
            has_ended = process_state(pid) == "Z"
            (mark,) = _EXIT_MARK.unpack_from(memory)
            if exchange >= mark - 1 if mark else has_ended:
                return rank
        return None
