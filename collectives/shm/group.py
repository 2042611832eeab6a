"""The process group of the shm backend."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.arrays import fold, shares
from collectives.communicator import REDUCTIONS, cut
from collectives.group import ProcessGroup
from collectives.handshake import CollectiveError
from collectives.health import exits
from collectives.health.stall_monitor import StallMonitor
from collectives.shm.control_block import STAGE_BYTES, Barrier, ControlBlock
from collectives.shm.side_channel import PipeChannel

ALL_GATHER_DATA = "the data of an all_gather"
_ONE_PASS_BYTES = 16 * 1024


class ShmGroup(ProcessGroup):
    backend = "shm"
    shares_memory = True

    def __init__(self, address: str, rank: int, size: int) -> None:
        self.rank = self.local_rank = rank
        self.size = self.local_size = self.most_on_a_host = size
        self._block = block = ControlBlock(size, address)
        channel = PipeChannel(block, rank)
        monitor = StallMonitor(channel, rank, size)
        channel.announce(monitor.start())
        weakref.finalize(self, monitor.is_closing.set).atexit = False
        self._barrier = Barrier(block, rank, monitor)
        self._stages_like = functools.lru_cache(256)(functools.partial(_stages, block))

    @property
    def host_ranks(self) -> Sequence[int]:
        return range(self.size)

    @property
    def shared_barrier(self) -> Barrier:
        return self._barrier

    def finish_handshake(self, record: bytes, status: int) -> None:
        """The rest of one that compiled code began, as in `Barrier.finish`."""
        self._require_same_header(record, self._barrier.finish(status, self._steps))

    def allow_idling(self) -> None:
        """Take no wait for a stall, as suits a rank that waits for commands."""
        self._barrier.waits_endlessly = True

    def _exchange(self, record: bytes) -> list[bytes]:
        return self._barrier.exchange(record, self._steps)

    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None:
        is_brief = self.size == 2 or flat.nbytes <= _ONE_PASS_BYTES
        reduce = self._reduce_in_one_pass if is_brief else self._reduce_in_shares
        step = STAGE_BYTES // flat.itemsize
        for start in range(0, len(flat) or 1, step):
            reduce(call, flat[start : start + step], REDUCTIONS[op])

    def _reduce_in_one_pass(self, call: str, piece: np.ndarray, combine: np.ufunc) -> None:
        parts = [*self._stages_like(self._barrier.turn, piece.dtype, len(piece))]
        parts[self.rank][...] = piece
        self._agree(call)
        if self.rank < 2:  # saves a read, and the first addition uses it before overwriting it
            parts[self.rank] = piece
        fold(combine, parts, piece)

    def _reduce_in_shares(self, call: str, piece: np.ndarray, combine: np.ufunc) -> None:
        """Each rank combines one share for all, so that its work does not grow with the group."""
        spans, turn = shares(len(piece), self.size), self._barrier.turn
        staged = self._stages_like(turn, piece.dtype, len(piece))
        results = self._stages_like(1 - turn, piece.dtype, len(piece))
        mine = spans[self.rank]
        for others in (slice(mine.start), slice(mine.stop, None)):
            staged[self.rank][others] = piece[others]
        self._agree(call)
        parts = [(piece if rank == self.rank else x)[mine] for rank, x in enumerate(staged)]
        fold(combine, parts, results[self.rank][mine])
        self._agree(call)
        for span, result in zip(spans, results, strict=True):
            piece[span] = result[span]

    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None:
        for start in range(0, max(len(data), 1), STAGE_BYTES):
            piece = data[start : start + STAGE_BYTES]
            stage = self._stages_like(self._barrier.turn, data.dtype, len(piece))[root]
            if self.rank == root:
                stage[:] = piece
            self._agree(call)
            if self.rank != root:
                piece[:] = stage

    def _all_gather(self, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]) -> None:
        targets = cut(joined, lengths)
        for start in range(0, max(lengths), STAGE_BYTES):
            window = slice(start, start + STAGE_BYTES)
            stages = self._stages_like(self._barrier.turn, mine.dtype, STAGE_BYTES)
            stages[self.rank][: len(mine[window])] = mine[window]
            self._agree(ALL_GATHER_DATA)
            for target, stage in zip(targets, stages, strict=True):
                target[window] = stage[: len(target[window])]

    def _all_to_all(self, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]) -> None:
        width = STAGE_BYTES // self.size  # a stage has a lane for each receiver
        longest = max(self._agree_on_counts("all_to_all()", max(map(len, sent))))
        for start in range(0, longest, width):
            window = slice(start, start + width)
            stages = self._stages_like(self._barrier.turn, sent[0].dtype, STAGE_BYTES)
            for rank, source in enumerate(sent):
                stages[self.rank][rank * width :][: len(source[window])] = source[window]
            self._agree("the data of an all_to_all")
            for target, stage in zip(received, stages, strict=True):
                target[window] = stage[self.rank * width :][: len(target[window])]


def share_host(group: ProcessGroup) -> ShmGroup:
    """Connect, through shared memory, workers that already reach each other in another way."""
    if group.local_size != group.size:
        raise CollectiveError("The shm backend needs all workers on one host; use the mpi backend.")
    block = ControlBlock(group.size) if group.rank == 0 else None
    address = group.broadcast_object(block.address if block else "")
    shared = ShmGroup(address, group.rank, group.size)
    # At exit this process waits for its peers in `group`, so they would never see it end.
    exits.at_exit(lambda: shared._block.retire(shared.rank))
    group.barrier()
    if block:
        block.close()
    return shared


def _stages(block: ControlBlock, turn: int, dtype: np.dtype[Any], length: int) -> list[np.ndarray]:
    return [np.frombuffer(block.stage(rank, turn), dtype, length) for rank in range(block.size)]
