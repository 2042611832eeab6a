"""Sees, with no meeting, which workers on this host have left. NCCL may never notice."""

import contextlib
import os
import socket
import struct

import psutil

from collectives.communicator import Communicator
from collectives.segment import Segment, map_segment

_FAREWELL = struct.Struct("q")  # 0 while the rank takes part


class LocalPeers:
    def __init__(self, group: Communicator) -> None:
        segment, here = Segment(_FAREWELL.size), socket.gethostname()
        self._own = map_segment(segment.address)
        self._others = {}
        places = group.all_gather_object((here, os.getpid(), segment.address))
        for rank, (host, pid, address) in enumerate(places):
            if host == here and rank != group.rank:
                with contextlib.suppress(OSError, psutil.Error):  # it is in another container
                    self._others[rank] = psutil.Process(pid), map_segment(address)
        group.barrier()
        segment.close()

    def leave(self, finished: int) -> None:
        """Say that this rank did its part in the first `finished` exchanges, and no more."""
        _FAREWELL.pack_into(self._own, 0, 1 + finished)

    def absent_from(self, exchange: int) -> int | None:
        """A rank that left without doing its part in that exchange. They are counted from 0."""
        for rank, (process, memory) in self._others.items():
            has_ended = _has_ended(process)
            (farewell,) = _FAREWELL.unpack_from(memory)
            if exchange >= farewell - 1 if farewell else has_ended:
                return rank
        return None


def _has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
