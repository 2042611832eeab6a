"""The processes of a job: started directly, or through mpiexec."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from collectives import environment
from collectives.board import Board, create_board
from launch import mpi_rank, mpi_worker
from launch.relay import Relay

_GRACE_SECONDS = 1.0
_WIND_DOWN_SECONDS = 5.0

Streams = Sequence[Mapping[int, Relay]]


class LaunchError(Exception):
    """The job could not be started, or mpiexec gave up on it."""


class Crew(Protocol):
    size: int

    def statuses(self) -> dict[int, int]:
        """The ranks that have ended, earliest first. A negative status is a signal."""

    def stop(self) -> None: ...


class ShmCrew:
    def __init__(self, program: Sequence[str], variables: Mapping[str, str], streams: Streams):
        self.size = len(streams)
        self._segment = create_board(self.size)
        self._ended: dict[int, int] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._board = Board(self._segment.address, self.size)
        for rank, relays in enumerate(streams):
            # Workers hear of a departure only from here. If they saw a failed peer end, their own
            # errors would race with its status and bury its traceback.
            self._board.register(rank, os.getpid())
            place = environment.shm_variables(self._segment.address, rank, self.size)
            process = subprocess.Popen(
                [sys.executable, *program],
                env={**variables, **place},
                stdin=subprocess.DEVNULL if rank else None,
                stdout=relays[1].writer if 1 in relays else None,
                stderr=relays[2].writer if 2 in relays else None,
                preexec_fn=mpi_rank.die_with_parent,
            )
            self._processes.append(process)

    def statuses(self) -> dict[int, int]:
        for rank, process in enumerate(self._processes):
            if rank not in self._ended and process.poll() is not None:
                self._ended[rank] = process.returncode
                if process.returncode == 0:
                    self._board.retire(rank)
        return self._ended

    def stop(self) -> None:
        _stop(self._processes)
        self._segment.close()


class MpiCrew:
    """mpiexec connects the ranks. Their output and statuses bypass it: see `mpi_rank`."""

    def __init__(self, program: Sequence[str], variables: Mapping[str, str], streams: Streams):
        self.size = len(streams)
        self._ended: dict[int, int] = {}
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._reports = open(reader, "rb")  # noqa: SIM115 (closed by stop)
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        wiring = {
            "program": ["-P", mpi_worker.__file__, *program],
            "reports": _address(writer),
            "streams": [
                {n: _address(relays[n].writer if n in relays else n) for n in (1, 2)}
                for relays in streams
            ],
            "input": _input(),
        }
        self._mpiexec = subprocess.Popen(
            [_find_mpiexec(), "-n", str(self.size), sys.executable, "-P", mpi_rank.__file__],
            env={**variables, mpi_rank.WIRING: json.dumps(wiring)},
            stdin=subprocess.DEVNULL if wiring["input"] else None,
            stdout=self._chatter,
            stderr=self._chatter,
            preexec_fn=mpi_rank.die_with_parent,
        )

    def statuses(self) -> dict[int, int]:
        mpiexec_ended = self._mpiexec.poll() is not None
        for line in (self._reports.read() or b"").splitlines():
            rank, status = map(int, line.split())
            self._ended[rank] = status
        if mpiexec_ended and len(self._ended) < self.size and not any(self._ended.values()):
            self._chatter.seek(0)
            said = self._chatter.read().decode(errors="replace").strip()
            message = f"mpiexec ended with status {self._mpiexec.returncode}"
            if self._ended:
                message += f" after rank {list(self._ended)[-1]} left the job"
            raise LaunchError(f"{message}\n{said}".strip())
        return self._ended

    def stop(self) -> None:
        if list(self._ended.values()) == [0] * self.size:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._mpiexec.wait(_WIND_DOWN_SECONDS)
        _stop([self._mpiexec])
        self._reports.close()
        self._chatter.close()


def _find_mpiexec() -> str:
    # mpi4py prefers an MPI that is installed in this environment, so its mpiexec comes first too.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        raise LaunchError("no mpiexec was found. Load your cluster's MPI, or `pip install mpich`.")
    return mpiexec


def _address(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _input() -> tuple[str, int] | None:
    """Where rank 0 finds the launcher's input, and the position in it.

    mpiexec aborts if input comes faster than it is read, so it forwards only what cannot be opened
    a second time, such as a socket.
    """
    mode = os.fstat(0).st_mode
    if stat.S_ISSOCK(mode) or not os.access(_address(0), os.R_OK):
        return None
    return _address(0), os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else 0


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()
