"""Hierarchical all-reduce: shared memory within each host, and MPI between them."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from collectives.arrays import fold, shares
from collectives.handshake import RECORD_BYTES
from collectives.health.stall_monitor import StallMonitor
from collectives.segment import Segment, map_segment
from collectives.shm.control_block import Barrier, ControlBlock

WINDOW_BYTES = 4 * 2**20
"""Arrays pass through a host's shared memory in pieces of this size."""

_LANE_BYTES = 256 * 1024  # less than this is not worth a message of its own
_ONE_PASS_BYTES = 64 * 1024


class Hierarchy:
    """A reduction in which each host totals its own ranks' arrays, and only totals are sent.

    A total is cut into lanes, as many as the smallest host has ranks. Lane k is the work of each
    host's k-th rank. MPI only moves bytes, so the order of addition is the same in every library.
    """

    def __init__(
        self, world: Any, host: Any, monitor: StallMonitor, complete: Callable[[Any], None]
    ) -> None:
        """`world` and `host` are MPI's communicators, and `complete` waits for an MPI request.

        All of `host` must be `within_reach`.
        """
        self._complete = complete
        self._local_rank, self._lanes = host.rank, min(world.allgather(host.size))
        ranks = host.allgather(world.rank)
        self._lane = world.Split(host.rank, key=ranks[0])
        self._inbox = np.empty(0, np.uint8)
        self.barrier: Barrier | None = None
        if host.size > 1:
            self._share_memory(host, ranks, monitor)

    def _share_memory(self, host: Any, ranks: list[int], monitor: StallMonitor) -> None:
        segments: list[ControlBlock | Segment] = []
        if host.rank == 0:
            segments = [ControlBlock(host.size), Segment((host.size + 1) * WINDOW_BYTES)]
        block, windows = host.bcast([segment.address for segment in segments])
        self.barrier = Barrier(ControlBlock(host.size, block), host.rank, monitor, ranks)
        self._windows = np.frombuffer(map_segment(windows), np.uint8).reshape(-1, WINDOW_BYTES)
        host.Barrier()
        for segment in segments:
            segment.close()

    def all_reduce(self, flat: np.ndarray, combine: np.ufunc) -> None:
        """All ranks must have agreed on the call."""
        step = WINDOW_BYTES // flat.itemsize
        reduce = self._reduce_piece if self.barrier else self._cross  # alone, there is one lane
        for start in range(0, len(flat), step):
            reduce(flat[start : start + step], combine)

    def _reduce_piece(self, piece: np.ndarray, combine: np.ufunc) -> None:
        assert self.barrier
        *parts, total = self._windows[:, : piece.nbytes].view(piece.dtype)
        parts[self._local_rank][:] = piece
        self.barrier.exchange(bytes(RECORD_BYTES))
        lanes = shares(len(piece), min(self._lanes, -(-piece.nbytes // _LANE_BYTES)))
        if self._local_rank < len(lanes):
            lane = lanes[self._local_rank]
            fold(combine, [part[lane] for part in parts], out=total[lane])
            self._cross(total[lane], combine)
        self.barrier.exchange(bytes(RECORD_BYTES))
        piece[:] = total

    def _cross(self, total: np.ndarray, combine: np.ufunc) -> None:
        """Combine this host's total with the other hosts', in place."""
        lane, data = self._lane, total.view(np.uint8)
        if lane.size == 2 or lane.size * len(data) <= _ONE_PASS_BYTES:
            received = self._rows(len(data))
            self._complete(lane.Iallgather(data, received))
            fold(combine, list(received.view(total.dtype)), out=total)
            return
        # Each host combines one share for all, and so sends under twice the total's size.
        spans, width = shares(len(total), lane.size), total.itemsize
        layout = [(s.stop - s.start) * width for s in spans], [s.start * width for s in spans]
        mine = total[spans[lane.rank]]
        received = self._rows(mine.nbytes)
        self._complete(lane.Ialltoallv([data, layout], [received, mine.nbytes]))
        fold(combine, list(received.view(total.dtype)), out=mine)
        self._complete(lane.Iallgatherv(None, [data, layout]))  # None is "in place"

    def _rows(self, nbytes: int) -> np.ndarray:
        """Room for so many bytes from each host."""
        needed = self._lane.size * nbytes
        if len(self._inbox) < needed:
            self._inbox = np.empty(needed, np.uint8)
        return self._inbox[:needed].reshape(self._lane.size, nbytes)


def within_reach(host: Any) -> Any:
    """Ranks in containers of their own cannot map each other's memory, and count as hosts."""
    files = [f"/proc/self/ns/{kind}" for kind in ("pid", "user")]
    spaces = [os.stat(file).st_ino for file in files if os.path.exists(file)]
    ranks = host.allgather((spaces, os.getpid()))
    first = [theirs for theirs, _ in ranks].index(spaces)
    # Nor can one that may not look at the first one's files, as under a set-user-ID program.
    return host.Split(first if os.path.exists(f"/proc/{ranks[first][1]}/exe") else host.rank)
