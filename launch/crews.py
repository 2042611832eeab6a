"""How the keepers of a job's workers are started: directly, or through mpiexec."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

from collectives import environment
from collectives.board import Board, create_board
from launch import keeper, mpi_worker
from launch.switchboard import Switchboard

_WIND_DOWN_SECONDS = 5.0


class LaunchError(Exception):
    """The job could not be started, or mpiexec gave up on it."""


class Crew(Protocol):
    def check(self, calls: Switchboard) -> None:
        """Look for ranks that have ended in a way that no keeper can report."""

    def retire(self, rank: int) -> None:
        """Let any peers that wait for `rank` know that it has gone."""

    def stop(self, has_succeeded: bool) -> None: ...


class ShmCrew:
    def __init__(self, program: Sequence[str], variables: Mapping[str, str], size: int) -> None:
        self._segment = create_board(size)
        self._board = Board(self._segment.address, size)
        self._keepers: list[subprocess.Popen[bytes]] = []
        for rank in range(size):
            # Workers hear of a departure only from here. If they saw a failed peer end, their own
            # errors would race with its status and bury its traceback.
            self._board.register(rank, os.getpid())
            place = environment.shm_variables(self._segment.address, rank, size)
            place |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
            self._keepers.append(_start([], program, {**variables, **place}))

    def check(self, calls: Switchboard) -> None:
        for rank, process in enumerate(self._keepers):
            if status := process.poll():
                calls.statuses.setdefault(rank, status)

    def retire(self, rank: int) -> None:
        self._board.retire(rank)

    def stop(self, has_succeeded: bool) -> None:
        for process in self._keepers:
            process.kill()
            process.wait()
        self._segment.close()


class MpiCrew:
    """mpiexec connects the ranks. Their output and statuses bypass it: see `keeper`."""

    def __init__(self, program: Sequence[str], variables: Mapping[str, str], size: int) -> None:
        self._size = size
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        starter = [find_mpiexec(), "-n", str(size)]
        program = ["-P", mpi_worker.__file__, *program]
        self._mpiexec = _start(starter, program, variables, self._chatter)

    def check(self, calls: Switchboard) -> None:
        if self._mpiexec.poll() is None:
            return
        calls.attend(0)
        ended = calls.statuses
        if len(ended) < self._size and not any(ended.values()):
            self._chatter.seek(0)
            said = self._chatter.read().decode(errors="replace").strip()
            message = f"mpiexec ended with status {self._mpiexec.returncode}"
            if ended:
                message += f" after rank {list(ended)[-1]} left the job"
            raise LaunchError(f"{message}\n{said}".strip())
        for rank in calls.lost:
            ended.setdefault(rank, -signal.SIGKILL)

    def retire(self, rank: int) -> None:
        """An MPI rank tells its peers itself."""

    def stop(self, has_succeeded: bool) -> None:
        if has_succeeded:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._mpiexec.wait(_WIND_DOWN_SECONDS)
        self._mpiexec.kill()
        self._mpiexec.wait()
        self._chatter.close()


def find_mpiexec() -> str:
    # mpi4py prefers an MPI that is installed in this environment, so its mpiexec comes first too.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        raise LaunchError("no mpiexec was found. Load your cluster's MPI, or `pip install mpich`.")
    return mpiexec


def _start(
    starter: Sequence[str],
    program: Sequence[str],
    variables: Mapping[str, str],
    output: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Deaf to the signals that a scheduler sends to every process: only workers may act on them."""
    return subprocess.Popen(
        [*starter, sys.executable, "-P", keeper.__file__],
        env={**variables, keeper.PROGRAM: json.dumps(program)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, keeper.PASSED_ON),
    )
