"""How the keepers of a job's workers are started: directly, or through mpiexec."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO, Protocol

from collectives import environment
from collectives.shm.control_block import ControlBlock
from launch import keeper, mpi_worker, mpiexec
from launch.mpiexec import LaunchError
from launch.plan import Plan
from launch.switchboard import Switchboard
from launch.trunks import open_trunks

_WIND_DOWN_SECONDS = 5.0
_STRAGGLING_SECONDS = 1.0


class Crew(Protocol):
    def check(self, calls: Switchboard) -> None:
        """Look for ranks that have ended in a way that no keeper can report."""

    def retire(self, rank: int) -> None:
        """Let any peers that wait for `rank` know that it has gone."""

    def stop(self, has_succeeded: bool) -> None: ...


class ShmCrew:
    def __init__(self, plan: Plan, variables: Mapping[str, str]) -> None:
        size = plan.workers
        variables = {**variables, **_orders(plan, plan.program)}
        self._board = ControlBlock(size)
        self._keepers: list[subprocess.Popen[bytes]] = []
        for rank in range(size):
            # Workers hear of a departure only from here. If they saw a failed peer end, their own
            # errors would race with its status and bury its traceback.
            self._board.register(rank, os.getpid())
            place = environment.shm_variables(self._board.address, rank, size)
            self._keepers.append(_start([], {**variables, **place, "RANK": str(rank)}))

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
        self._board.close()


class MpiCrew:
    """mpiexec connects the ranks. Their output and statuses bypass it: see `keeper`."""

    def __init__(self, plan: Plan, variables: Mapping[str, str]) -> None:
        self._size = plan.workers
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        variables = {**variables, **_orders(plan, ["-P", mpi_worker.__file__, *plan.program])}
        if plan.is_on_cluster:
            workers = {host.name: host.workers for host in plan.hosts}
            starter, variables = mpiexec.on_hosts(workers, variables)
        else:
            starter = mpiexec.on_this_host(plan.workers)
        self._mpiexec = _start(starter, variables, self._chatter)

    def check(self, calls: Switchboard) -> None:
        ended = calls.statuses
        if list(ended.values())[:2] == [0, -signal.SIGTERM]:  # Open MPI's answer to os._exit(0)
            raise LaunchError(f"mpiexec gave up after rank {next(iter(ended))} left the job")
        if self._mpiexec.poll() is None:
            return
        deadline = time.monotonic() + _STRAGGLING_SECONDS  # reports from other hosts take a while
        while len(ended) < self._size and not any(ended.values()) and time.monotonic() < deadline:
            calls.attend(_STRAGGLING_SECONDS / 50)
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
        mpiexec.stop(self._mpiexec, _WIND_DOWN_SECONDS if has_succeeded else 0)
        self._chatter.close()


class ClusterCrew:
    """An MpiCrew that starts once every host has a deputy for its keepers to call."""

    def __init__(self, plan: Plan, variables: Mapping[str, str]) -> None:
        self._plan, self._variables = plan, variables
        self._ranks: MpiCrew | None = None
        self._cleanup = contextlib.ExitStack()
        names, request = [host.name for host in plan.hosts], {"address": variables[keeper.LAUNCHER]}
        self._trunks = self._cleanup.enter_context(open_trunks(names, request, variables))

    def check(self, calls: Switchboard) -> None:
        for trunk in self._trunks:
            if trunk.fault:
                raise LaunchError(trunk.fault)
        if self._ranks:
            self._ranks.check(calls)
        elif all(trunk.greeting is not None for trunk in self._trunks):
            self._ranks = MpiCrew(self._plan, self._variables)

    def retire(self, rank: int) -> None:
        """An MPI rank tells its peers itself."""

    def stop(self, has_succeeded: bool) -> None:
        with self._cleanup:
            if self._ranks:
                self._ranks.stop(has_succeeded)


def start_crew(plan: Plan, variables: Mapping[str, str]) -> Crew:
    if plan.is_on_cluster:
        return ClusterCrew(plan, variables)
    return (MpiCrew if plan.backend == "mpi" else ShmCrew)(plan, variables)


def _orders(plan: Plan, arguments: Sequence[str]) -> dict[str, str]:
    hosts = [(host.workers, host.thread_variables()) for host in plan.hosts]
    ignored = [number for number in keeper.PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
    orders = {"arguments": arguments, "hosts": hosts, "ignored": ignored}
    return {keeper.PROGRAM: json.dumps(orders)}


def _start(
    starter: Sequence[str],
    variables: Mapping[str, str],
    output: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Deaf to the signals that a scheduler sends to every process: only workers may act on them."""
    return subprocess.Popen(
        [*starter, sys.executable, "-P", keeper.__file__],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        # Open MPI gives each rank a process group, which its own terminal would stop for reading.
        start_new_session=bool(starter),
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, keeper.PASSED_ON),
    )
