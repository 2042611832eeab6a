"""Collectives through MPI, for workers that mpiexec or srun started."""

import atexit
import functools
import itertools
import os
import sys
import time
from collections.abc import Sequence
from types import ModuleType, TracebackType
from typing import Any

import numpy as np

from collectives.communicator import REDUCTIONS, Communicator, cut
from collectives.meeting import RECORD_BYTES, CollectiveError, DepartureError, departure

_LEAVING = "exit"
_SPIN_SECONDS = 0.002
_LONGEST_NAP_SECONDS = 0.002
_GRACE_SECONDS = 1.0
_MOST_ELEMENTS = 2**30  # Open MPI counts in 32 bits

_is_failing = False


def abandon_job() -> None:
    """This process is about to fail: let it exit at once, and its launcher end the other ranks."""
    global _is_failing
    _is_failing = True


def abort_at_exit() -> None:
    """End the job with status 1. Left to itself, mpiexec may report the signal that it sends."""
    from mpi4py.run import set_abort_status

    if not _is_failing:  # else dpt-launch is in charge
        abandon_job()
        set_abort_status(1)


def load_mpi() -> ModuleType:
    """Import mpi4py's MPI module, which loads the library."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CollectiveError(
            "No MPI library was found. Load your cluster's MPI, or `pip install mpich`."
        ) from error
    return MPI


class MpiCommunicator(Communicator):
    backend = "mpi"

    def __init__(self, launched: int) -> None:
        import mpi4py

        # Finalizing waits for every rank, so it must happen only once all of them are leaving.
        mpi4py.rc.finalize = False
        self._mpi = mpi = load_mpi()
        if mpi.COMM_WORLD.size != launched:
            library = mpi.Get_library_version().splitlines()[0]
            raise CollectiveError(
                f"The launcher started {launched} workers, but MPI sees {mpi.COMM_WORLD.size}. "
                f"Use the mpiexec that belongs to the library in use: {library}"
            )
        self._world = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        host = self._world.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = host.rank, host.size
        host.Free()
        self._ops = {"sum": mpi.SUM, "prod": mpi.PROD, "max": mpi.MAX, "min": mpi.MIN}
        # What MPI's own max and min make of a NaN depends on the rank that asks.
        self._float_ops = self._ops | {
            op: mpi.Op.Create(functools.partial(_combine, REDUCTIONS[op]), commute=False)
            for op in ("max", "min")
        }
        self._departed: int | None = None
        self._pid = os.getpid()
        self._report_exception = sys.excepthook
        sys.excepthook = self._fail
        atexit.register(self._leave)

    def _swap_records(self, record: bytes) -> list[bytes]:
        if self._departed is not None:  # MPI is finalized, and would abort
            raise departure(self._departed)
        joined = bytearray(RECORD_BYTES * self.size)
        _await(self._world.Iallgather(record, joined))
        return [bytes(joined[i : i + RECORD_BYTES]) for i in range(0, len(joined), RECORD_BYTES)]

    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None:
        self._meet(call)
        # MPI has no arithmetic on booleans, and half precision is an extension.
        carrier = {"?": np.int32, "e": np.float32}.get(flat.dtype.char)
        numbers = flat.astype(carrier) if carrier else flat
        operation = (self._float_ops if flat.dtype.kind == "f" else self._ops)[op]
        for piece in _pieces(numbers):
            _drive(self._world.Iallreduce(self._mpi.IN_PLACE, piece, operation))
        if carrier:
            with np.errstate(over="ignore"):
                flat[:] = numbers

    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None:
        self._meet(call)
        self._send_from(root, data)

    def _all_gather(
        self, call: str, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]
    ) -> None:
        if len(joined) <= _MOST_ELEMENTS:
            starts = [0, *itertools.accumulate(lengths[:-1])]
            _drive(self._world.Iallgatherv(mine, [joined, (lengths, starts)]))
            return
        parts = cut(joined, lengths)
        parts[self.rank][:] = mine
        for root, part in enumerate(parts):
            self._send_from(root, part)

    def _send_from(self, root: int, data: np.ndarray) -> None:
        for piece in _pieces(data):
            _drive(self._world.Ibcast(piece, root))

    def _mismatch(self, calls: list[str]) -> CollectiveError:
        if _LEAVING not in calls:
            return super()._mismatch(calls)
        self._departed = calls.index(_LEAVING)
        self._mpi.Finalize()  # together, or mpiexec would end the job with the leaver's status 0
        if calls[self.rank] != _LEAVING:
            time.sleep(_GRACE_SECONDS)  # if that rank failed, its status is the one to end the job
        return departure(self._departed)

    def _fail(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not isinstance(error, DepartureError):  # the rank that left waits to give its status
            abort_at_exit()
        self._report_exception(kind, error, trace)

    def _leave(self) -> None:
        if _is_failing or os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        try:
            self._meet(_LEAVING)
        except CollectiveError:
            return  # the ranks that go on report it
        self._mpi.Finalize()


def _combine(combine: np.ufunc, earlier: Any, later: Any, datatype: Any) -> None:
    result = np.frombuffer(later, datatype.typechar)
    combine(np.frombuffer(earlier, datatype.typechar), result, out=result)


def _pieces(flat: np.ndarray) -> list[np.ndarray]:
    return [flat[i : i + _MOST_ELEMENTS] for i in range(0, len(flat), _MOST_ELEMENTS)]


def _await(request: Any) -> None:
    """Wait for ranks that may be far behind. MPI's own waits would spin for all that time."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, _LONGEST_NAP_SECONDS))


def _drive(request: Any) -> None:
    """Move data between ranks that have all arrived, yielding to those that share this core."""
    while not request.Test():
        os.sched_yield()
