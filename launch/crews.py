"""The processes of a job: started directly, or through mpiexec."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from collectives import environment
from collectives.board import Board, create_board
from launch import mpi_rank
from launch.relay import Relay

_GRACE_SECONDS = 1.0

Streams = Sequence[Mapping[int, Relay]]


class LaunchError(Exception):
    """The job could not be started."""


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
        board = Board(self._segment.address, self.size)
        for rank, relays in enumerate(streams):
            place = environment.shm_variables(self._segment.address, rank, self.size)
            process = subprocess.Popen(
                [sys.executable, *program],
                env={**variables, **place},
                stdin=subprocess.DEVNULL if rank else None,
                stdout=relays[1].writer if 1 in relays else None,
                stderr=relays[2].writer if 2 in relays else None,
                preexec_fn=mpi_rank.die_with_parent,
            )
            board.register(rank, process.pid)
            self._processes.append(process)

    def statuses(self) -> dict[int, int]:
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                self._ended.setdefault(rank, process.returncode)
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
            "program": list(program),
            "reports": _address(writer),
            "streams": [
                {n: _address(relays[n].writer if n in relays else n) for n in (1, 2)}
                for relays in streams
            ],
            "terminal": _address(0) if os.isatty(0) else None,
        }
        self._mpiexec = subprocess.Popen(
            [_find_mpiexec(), "-n", str(self.size), sys.executable, "-P", mpi_rank.__file__],
            env={**variables, mpi_rank.WIRING: json.dumps(wiring)},
            stdin=subprocess.DEVNULL if wiring["terminal"] else None,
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
            raise LaunchError(f"mpiexec ended with status {self._mpiexec.returncode}\n{said}")
        return self._ended

    def stop(self) -> None:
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


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.wait()
