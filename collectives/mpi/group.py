"""The process group of the mpi backend."""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collectives import environment
from collectives.communicator import REDUCTIONS, cut
from collectives.group import ProcessGroup, Tag
from collectives.handshake import RECORD_BYTES, CollectiveError, DepartureError, departure
from collectives.health import exits, recovery
from collectives.health.stall_monitor import StallMonitor
from collectives.health.status_page import IS_BLOCKED, page
from collectives.mpi import startup
from collectives.mpi.communication_thread import CommunicationThread
from collectives.mpi.hierarchy import Hierarchy, within_reach
from collectives.mpi.side_channel import MpiChannel

_SPIN_SECONDS = 0.002
_MAX_SLEEP_SECONDS = 0.002
_OVERLAP_SLEEP_SECONDS = 0.0002
_OVERLAP_POLLS = 16  # between sleeps; over TCP, each may move as little as one packet
_LONG_SECONDS = 0.1
_GRACE_SECONDS = 1.0
_MOST_ELEMENTS = 2**30  # Open MPI counts in 32 bits
_FLIPPED = bytes(range(255, -1, -1))

_is_failing = False


def mark_failing() -> None:
    """This process is about to fail: let it exit at once, and its launcher end the other ranks."""
    global _is_failing
    _is_failing = True


def abort_at_exit(status: int = 1) -> None:
    """End the job with `status`. Left to itself, mpiexec may report the signal that it sends."""
    from mpi4py.run import set_abort_status

    if not _is_failing:  # else dpt-launch is in charge
        mark_failing()
        set_abort_status(status)


def _unlink_shared_memory() -> None:
    """MPICH removes its files only as it finalizes, so each failed job would leave megabytes."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for name in re.findall(r"/dev/shm/mpich_shm_\w+$", mapped, re.MULTILINE):
        Path(name).unlink(missing_ok=True)


class MpiGroup(ProcessGroup):
    backend = "mpi"

    def __init__(self, member: environment.Membership, is_leaving: bool = False) -> None:
        """A rank that connects only in order to leave waits without a limit."""
        with contextlib.nullcontext() if is_leaving else startup.watched(member.rank):
            self._mpi = mpi = startup.start_mpi()
            self._world = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        if self.size != member.size:
            raise CollectiveError(
                f"The launcher started {member.size} workers, but MPI sees {self.size}. "
                f"Use the mpiexec that belongs to the library in use: {startup.library_name()}"
            )
        host = self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = host.rank, host.size
        self._channel = channel = MpiChannel(self._world, host)
        self._monitor = StallMonitor(channel, self.rank, self.size)
        self._hierarchy = self._thread = None
        near = within_reach(host)
        self._host_ranks: list[int] = near.allgather(self.rank)
        self.most_on_a_host = max(self._world.allgather(near.size))
        if host.size < self.size:
            self._hierarchy = Hierarchy(self._world, near, self._monitor, self._await)
        near.Free()
        host.Free()
        _unlink_shared_memory()  # every rank has mapped it by now
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            # Python 3.12 starts no thread in an exit handler.
            channel.announce(None if is_leaving else self._monitor.start())
            # Within one host, moving bytes is itself the cores' work.
            if self._hierarchy and not is_leaving:
                self._thread = CommunicationThread()
                if barrier := self._hierarchy.barrier:
                    barrier.must_sleep = self._thread.is_overlapping
        self._ops = {"sum": mpi.SUM, "prod": mpi.PROD, "max": mpi.MAX, "min": mpi.MIN}
        # What MPI's own max and min make of a NaN depends on the rank that asks.
        self._float_ops = self._ops | {
            op: mpi.Op.Create(functools.partial(_combine, REDUCTIONS[op]), commute=False)
            for op in ("max", "min")
        }
        self._is_leaving = self._must_finalize = False
        self._fault: CollectiveError | None = None
        self._abandoned: list[Any] = []
        """Requests that never completed. MPI may still write to their buffers."""
        page.words[IS_BLOCKED] = False
        os.register_at_fork(after_in_child=self._refuse_calls_in_child)
        exits.on_uncaught(self._fail)
        exits.at_exit(self.leave)

    @property
    def host_ranks(self) -> Sequence[int]:
        return self._host_ranks

    def start_all_reduce(self, array: np.ndarray) -> Callable[[], None]:
        """The communication thread takes turns with this one on the same MPI communicator.

        On one of its own, it would wait for ever for a rank that had made another call, or left.
        """
        if self._thread is None:
            return super().start_all_reduce(array)
        wait = self._thread.submit(functools.partial(self.all_reduce, array))
        return functools.partial(self._await_thread, wait)

    def _await_thread(self, wait: Callable[[], None]) -> None:
        try:
            wait()
        except DepartureError:
            self._finalize_with_leaver()
            raise

    def _exchange(self, record: bytes) -> list[bytes]:
        if self._thread:
            self._await_thread(self._thread.finish)
        if self._fault:  # MPI is finalized, or in the middle of a call
            raise self._fault
        if recovery.must_halt():  # MPICH may crash as it sends over a connection that has broken
            self._monitor.halt()
        # Records are mostly equal, which a message that does not grow with the job can show:
        # only then does every bit, and every flipped bit, survive an AND.
        own = record + record.translate(_FLIPPED)
        common = bytearray(own)
        request = self._world.Iallreduce(self._mpi.IN_PLACE, common, self._mpi.BAND)
        self._await(request, may_sleep=True)
        if common == own:
            return [record] * self.size
        joined = bytearray(RECORD_BYTES * self.size)
        self._await(self._world.Iallgather(record, joined))
        return [bytes(joined[i : i + RECORD_BYTES]) for i in range(0, len(joined), RECORD_BYTES)]

    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None:
        self._agree(call)
        if self._hierarchy:
            try:
                self._hierarchy.all_reduce(flat, REDUCTIONS[op])
            except CollectiveError as fault:
                self._fault = fault
                raise
            return
        # MPI has no arithmetic on booleans, and half precision is an extension.
        # Open MPI's vectorised sums of 8 and 16 bits saturate, where they should wrap round.
        wide_type = {**dict.fromkeys("?bBhH", np.int32), "e": np.float32}.get(flat.dtype.char)
        numbers = flat.astype(wide_type) if wide_type else flat
        operation = (self._float_ops if flat.dtype.kind == "f" else self._ops)[op]
        for piece in _pieces(numbers):
            self._await(self._world.Iallreduce(self._mpi.IN_PLACE, piece, operation))
        if wide_type:
            with np.errstate(over="ignore"):
                flat[:] = numbers

    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None:
        self._agree(call)
        self._send_from(root, data)

    def _all_gather(self, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]) -> None:
        if len(joined) <= _MOST_ELEMENTS:
            starts = [0, *itertools.accumulate(lengths[:-1])]
            self._await(self._world.Iallgatherv(mine, [joined, (lengths, starts)]))
            return
        parts = cut(joined, lengths)
        parts[self.rank][:] = mine
        for root, part in enumerate(parts):
            self._send_from(root, part)

    def _all_to_all(self, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]) -> None:
        self._agree("all_to_all()")
        requests = [
            post(piece, rank)
            for post, arrays in ((self._world.Irecv, received), (self._world.Isend, sent))
            for rank, array in enumerate(arrays)
            for piece in _pieces(array)
        ]
        for request in requests:
            self._await(request)

    def _send_from(self, root: int, data: np.ndarray) -> None:
        for piece in _pieces(data):
            self._await(self._world.Ibcast(piece, root))

    def _mismatch(self, tags: list[Tag], calls: list[str]) -> CollectiveError:
        if Tag.LEAVE not in tags:
            return super()._mismatch(tags, calls)
        self._fault = departure(tags.index(Tag.LEAVE), self._steps)
        self._must_finalize = True
        self._finalize_with_leaver()
        return self._fault

    def _finalize_with_leaver(self) -> None:
        """Finalize with a rank that is leaving, or mpiexec would end the job with its status 0."""
        if not self._must_finalize or (self._thread and self._thread.is_current()):
            return  # MPI lets only the thread that started it finalize
        self._must_finalize = False
        self._finalize()
        if not self._is_leaving:
            time.sleep(_GRACE_SECONDS)  # if that rank failed, its status is the one to end the job

    def _await(self, request: Any, may_sleep: bool = False) -> None:
        """MPI's own waits would spin. Sleep suits only a wait for ranks that may be far behind."""
        start = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - start
                if self._thread and self._thread.is_overlapping():
                    if not any(request.Test() for _ in range(_OVERLAP_POLLS)):
                        time.sleep(min(_OVERLAP_SLEEP_SECONDS + waited / 25, _MAX_SLEEP_SECONDS))
                elif may_sleep and waited > _SPIN_SECONDS:
                    time.sleep(min(waited / 50, _MAX_SLEEP_SECONDS))
                else:
                    os.sched_yield()  # the awaited rank may need this very core
                if waited > _LONG_SECONDS:
                    self._monitor.keep_waiting(is_endless=self._is_leaving)
        except CollectiveError as fault:
            self._fault = fault
            self._abandoned.append(request)
            raise
        except self._mpi.Exception as error:  # some transports notice that a peer has died
            if recovery.is_prepared():
                self._abandoned.append(request)
                self._monitor.halt(f"MPI failed on rank {self.rank}: {error}")
            raise
        finally:
            self._monitor.stop_waiting()

    def _refuse_calls_in_child(self) -> None:
        self._thread = None
        self._fault = CollectiveError(
            "MPI does not work in a forked process, so this one cannot run a step or a collective. "
            "Leave those to its parent. Eager code and dpt.jit.compile work here."
        )

    def _finalize(self) -> None:
        self._monitor.close()
        self._channel.close()
        self._mpi.Finalize()

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, DepartureError):  # the rank that left waits to give its status
            abort_at_exit()

    def leave(self) -> None:
        if self._mpi.Is_finalized():
            return
        # A rank that obeys a scheduler's SIGTERM lets its peers finish saving.
        if exits.has_failed() or self._fault:
            abort_at_exit(exits.status() or 1)
        if _is_failing:
            self._monitor.close()
            return
        self._is_leaving = True
        try:
            self.handshake(Tag.LEAVE)
        except CollectiveError:
            return  # the ranks that go on report it
        self._finalize()


def _combine(combine: np.ufunc, earlier: Any, later: Any, datatype: Any) -> None:
    result = np.frombuffer(later, datatype.typechar)
    combine(np.frombuffer(earlier, datatype.typechar), result, out=result)


def _pieces(flat: np.ndarray) -> list[np.ndarray]:
    return [flat[i : i + _MOST_ELEMENTS] for i in range(0, len(flat), _MOST_ELEMENTS)]
