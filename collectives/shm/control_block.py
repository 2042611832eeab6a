"""The control block, a host's shared records, semaphores and staging space, and its barrier.

POSIX semaphores give a barrier its memory ordering on any processor, need no compiler, and cost no
system call unless the waiter has gone to sleep.
"""

import ctypes
import itertools
import os
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from collectives.handshake import RECORD_BYTES, CollectiveError, departure
from collectives.health.stack_report import process_state
from collectives.health.stall_monitor import StallMonitor
from collectives.segment import Segment, map_segment

STAGE_BYTES = 512 * 1024
"""Arrays pass through the block in pieces of this size, which stay in a core's cache."""
SPIN_SECONDS = 0.002
"""For this long a waiting rank only yields its core. Then it sleeps."""

_LIVENESS_SECONDS = 0.1

# Each rank's part of the block. Records and stages come in pairs and alternate between barriers,
# so that a rank can fill one while its peers still read the other.
_LINE = 64
_PID = 0
_ARRIVALS = 8
_PASSES = 16
_ENDPOINT_LENGTH = 24
_RECORDS = _LINE
_SEMAPHORES = _RECORDS + 2 * RECORD_BYTES
_ENDPOINT = 2048
_STAGES = 4096
_PART_BYTES = _STAGES + 2 * STAGE_BYTES

_RETIRED = -1

_Round = tuple[ctypes.c_void_p, ctypes.c_void_p]
_WORD = struct.Struct("q")
_libc = ctypes.CDLL(None)


class ControlBlock:
    """The memory that a group's ranks share. Whoever starts them makes one, with no `address`."""

    def __init__(self, size: int, address: str = "") -> None:
        self._segment = None if address else Segment(size * _PART_BYTES)
        self.address = self._segment.address if self._segment else address
        self.memory = map_segment(self.address)
        self.size = size
        self.rounds = (size - 1).bit_length()
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        if self._segment:
            for rank, round_ in itertools.product(range(size), range(self.rounds)):
                _libc.sem_init(self.semaphore(rank, round_), 1, 0)

    def close(self) -> None:
        """Withdraw the address, if this process made the block."""
        if self._segment:
            self._segment.close()

    def semaphore(self, rank: int, round_: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.start + rank * _PART_BYTES + _SEMAPHORES + round_ * _LINE)

    def stage(self, rank: int, turn: int) -> memoryview:
        """A rank writes its own before that turn's handshake, and may read any after it."""
        start = rank * _PART_BYTES + _STAGES + turn * STAGE_BYTES
        return memoryview(self.memory)[start : start + STAGE_BYTES]

    def register(self, rank: int, pid: int) -> None:
        """Name the process whose end means that `rank` has left."""
        _WORD.pack_into(self.memory, rank * _PART_BYTES + _PID, pid)

    def retire(self, rank: int) -> None:
        """Say that `rank` has left, although its registered process lives on."""
        self.register(rank, _RETIRED)

    def has_left(self, rank: int) -> bool:
        pid = self.word(rank, _PID)
        return pid == _RETIRED or (pid != 0 and process_state(pid) == "Z")

    def set_endpoint(self, rank: int, endpoint: bytes) -> None:
        """Tell the other ranks how to reach `rank` through the side channel."""
        start = rank * _PART_BYTES
        self.memory[start + _ENDPOINT : start + _ENDPOINT + len(endpoint)] = endpoint
        _WORD.pack_into(self.memory, start + _ENDPOINT_LENGTH, len(endpoint))

    def endpoint(self, rank: int) -> bytes:
        start = rank * _PART_BYTES + _ENDPOINT
        return self.memory[start : start + self.word(rank, _ENDPOINT_LENGTH)]

    def word(self, rank: int, field: int) -> int:
        return _WORD.unpack_from(self.memory, rank * _PART_BYTES + field)[0]


class Wiring(NamedTuple):
    """The addresses of one rank's side of a barrier, for compiled code that passes it."""

    records: int
    stages: int
    """These two are rank 0's pairs. Each rank's lie `rank_stride` bytes after the last one's."""
    rank_stride: int
    arrivals: int
    passes: int
    ahead: list[ctypes.c_void_p]
    own: list[ctypes.c_void_p]
    """For each round, the semaphores that it posts and awaits."""


class Barrier:
    """One rank's side of the barrier in a control block, at which ranks exchange records."""

    def __init__(
        self, block: ControlBlock, rank: int, monitor: StallMonitor, ranks: Sequence[int] = ()
    ) -> None:
        """`ranks` are those that the block's workers have in the job, if it has others too."""
        self.must_sleep: Callable[[], bool] = lambda: False
        """Whether another thread needs this core, so that a wait may not begin by spinning."""
        self.waits_endlessly = False
        """Whether a long wait is no stall."""
        self.fast_path: Callable[[bytes, int], int] | None = None
        """A compiled `exchange`, given a record and how much of it to compare with the others'.

        It gives 0 if all ranks soon came with the same, and otherwise a status for `finish`.
        """
        self._monitor = monitor
        self._block = block
        self._rank = rank
        self._ranks = ranks or range(block.size)
        self._fault: CollectiveError | None = None
        # A dissemination barrier: in round k, signal the rank 2**k ahead and hear from one behind.
        self._rounds = [
            (block.semaphore((rank + 2**k) % block.size, k), block.semaphore(rank, k))
            for k in range(block.rounds)
        ]
        parts = range(0, block.size * _PART_BYTES, _PART_BYTES)
        self._records = [
            [slice(part + start, part + start + RECORD_BYTES) for part in parts]
            for start in (_RECORDS, _RECORDS + RECORD_BYTES)
        ]
        if not block.word(rank, _PID):
            block.register(rank, os.getpid())

    @property
    def turn(self) -> int:
        """Which of each pair belongs to the next handshake."""
        return self._arrivals & 1

    @property
    def _arrivals(self) -> int:
        return self._block.word(self._rank, _ARRIVALS)

    def wiring(self) -> Wiring:
        first = self._block.start
        part = first + self._rank * _PART_BYTES
        ahead, own = [x for x, _ in self._rounds], [x for _, x in self._rounds]
        return Wiring(
            first + _RECORDS,
            first + _STAGES,
            _PART_BYTES,
            part + _ARRIVALS,
            part + _PASSES,
            ahead,
            own,
        )

    def exchange(self, record: bytes, steps: int = 0) -> list[bytes]:
        """Returns every rank's record. An error says that a rank left after so many `steps`."""
        if self._fault:  # the semaphores are out of step for good
            raise self._fault
        if self.fast_path:
            status = self.fast_path(record, RECORD_BYTES)
            return self.finish(status, steps) if status else [record] * self._block.size
        memory, arrivals = self._block.memory, self._arrivals
        memory[self._records[arrivals & 1][self._rank]] = record
        _WORD.pack_into(memory, self._rank * _PART_BYTES + _ARRIVALS, arrivals + 1)
        return self._pass(self._rounds, arrivals + 1, steps)

    def finish(self, status: int, steps: int = 0) -> list[bytes]:
        """The rest of an exchange that compiled code began.

        That gave up waiting in round `status`, counted from 1, or else it passed them all.
        """
        if status <= len(self._rounds):
            self._sleep(self._rounds[status - 1][1], steps)
        return self._pass(self._rounds[status:], self._arrivals, steps)

    def _pass(self, rounds: Sequence[_Round], arrivals: int, steps: int) -> list[bytes]:
        for ahead, own in rounds:
            _libc.sem_post(ahead)
            if _libc.sem_trywait(own):
                self._wait(own, steps)
        memory = self._block.memory
        _WORD.pack_into(memory, self._rank * _PART_BYTES + _PASSES, arrivals)
        return [memory[slot] for slot in self._records[(arrivals - 1) & 1]]

    def _wait(self, semaphore: ctypes.c_void_p, steps: int) -> None:
        stop_spinning = time.monotonic() + SPIN_SECONDS
        while time.monotonic() < stop_spinning and not self.must_sleep():
            os.sched_yield()  # the awaited rank may need this very core
            if not _libc.sem_trywait(semaphore):
                return
        self._sleep(semaphore, steps)

    def _sleep(self, semaphore: ctypes.c_void_p, steps: int) -> None:
        try:
            while _libc.sem_timedwait(semaphore, _timespec(time.time() + _LIVENESS_SECONDS)):
                self._require_peers(steps)
                self._monitor.keep_waiting(self.waits_endlessly)
        except CollectiveError as fault:
            self._fault = fault
            raise
        finally:
            self._monitor.stop_waiting()

    def _require_peers(self, steps: int) -> None:
        block = self._block
        # Arriving is not enough: until a rank has passed the barrier, it owes signals to others.
        missing = [
            rank
            for rank in range(block.size)
            if block.has_left(rank) and block.word(rank, _PASSES) < self._arrivals
        ]
        if missing:
            # The one that left first is the cause; the rest may have given up on it.
            first = min(missing, key=lambda rank: block.word(rank, _ARRIVALS))
            raise departure(self._ranks[first], steps)


def _timespec(moment: float) -> ctypes.Array[ctypes.c_long]:
    return (ctypes.c_long * 2)(int(moment), int(moment % 1 * 1e9))
