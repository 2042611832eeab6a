"""Spawners, which start the supervisors of a job's workers: directly, or through mpiexec."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from typing import IO, Protocol

from collectives import environment
from collectives.shm.control_block import ControlBlock

from .. import mpiexec
from ..control.server import ControlServer
from ..mpiexec import LaunchError
from ..planning.job_spec import JobSpec
from ..remote.agent_link import open_links
from ..worker import runner, supervisor

_WIND_DOWN_SECONDS = 5.0
_LATE_REPORT_SECONDS = 1.0
_STRANDED_SECONDS = 1.0


class Spawner(Protocol):
    def check(self, server: ControlServer) -> None:
        """Look for ranks that have ended in a way that no supervisor can report."""

    def retire(self, rank: int) -> None:
        """Let any peers that wait for `rank` know that it has gone."""
        return  # an MPI rank tells its peers itself

    def lost_hosts(self) -> Collection[str]:
        return ()

    def stop(self, has_succeeded: bool) -> None: ...


class ShmSpawner(Spawner):
    def __init__(self, spec: JobSpec, variables: Mapping[str, str]) -> None:
        size = spec.workers
        variables = {**variables, **_program_variable(spec, spec.program)}
        self._block = ControlBlock(size)
        self._supervisors: list[subprocess.Popen[bytes]] = []
        for rank in range(size):
            # Workers hear of a departure only from here. If they saw a failed peer end, their own
            # errors would race with its status and bury its traceback.
            self._block.register(rank, os.getpid())
            member = environment.shm_variables(self._block.address, rank, size)
            self._supervisors.append(_start([], {**variables, **member, "RANK": str(rank)}))

    def check(self, server: ControlServer) -> None:
        for rank, process in enumerate(self._supervisors):
            if status := process.poll():
                server.statuses.setdefault(rank, status)

    def retire(self, rank: int) -> None:
        self._block.retire(rank)

    def stop(self, has_succeeded: bool) -> None:
        for process in self._supervisors:
            process.kill()
            process.wait()
        self._block.close()


class MpiSpawner(Spawner):
    """A spawner through mpiexec, which the ranks' output and statuses bypass: see `supervisor`."""

    def __init__(self, spec: JobSpec, variables: Mapping[str, str]) -> None:
        self._size, self._stranded_since = spec.workers, math.inf
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by stop)
        variables = {**variables, **_program_variable(spec, ["-P", runner.__file__, *spec.program])}
        if spec.cluster:
            workers = {host.name: host.workers for host in spec.hosts}
            starter, variables = mpiexec.on_hosts(workers, variables)
        else:
            starter = mpiexec.command_for({"localhost": spec.workers})
        self._mpiexec = _start(starter, variables, self._log)

    def check(self, server: ControlServer) -> None:
        ended = server.statuses
        if list(ended.values())[:2] == [0, -signal.SIGTERM]:  # Open MPI's answer to os._exit(0)
            raise LaunchError(f"mpiexec gave up after rank {next(iter(ended))} left the job")
        self._write_off_stranded(server)
        if self._mpiexec.poll() is None:
            return
        deadline = time.monotonic() + _LATE_REPORT_SECONDS  # reports from other hosts take a while
        while len(ended) < self._size and not any(ended.values()) and time.monotonic() < deadline:
            server.poll(_LATE_REPORT_SECONDS / 50)
        if len(ended) < self._size and not any(ended.values()):
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip()
            message = f"mpiexec ended with status {self._mpiexec.returncode}"
            if ended:
                message += f" after rank {list(ended)[-1]} left the job"
            raise LaunchError(f"{message}\n{said}".strip())
        for rank in server.lost:
            ended.setdefault(rank, -signal.SIGKILL)

    def _write_off_stranded(self, server: ControlServer) -> None:
        """A rank that a signal has ended cannot tell those that wait for it, as in MPI's start."""
        ended, now = server.statuses, time.monotonic()
        left = [rank for rank in range(self._size) if rank not in ended]
        is_stranded = any(ended.values()) and all(server.pages[rank].is_blocked for rank in left)
        self._stranded_since = min(self._stranded_since, now) if is_stranded else math.inf
        if now > self._stranded_since + _STRANDED_SECONDS:
            ended.update(dict.fromkeys(left, -signal.SIGTERM))

    def stop(self, has_succeeded: bool) -> None:
        mpiexec.stop(self._mpiexec, _WIND_DOWN_SECONDS if has_succeeded else 0)
        self._log.close()


class ClusterSpawner(Spawner):
    """An MpiSpawner that starts once every host has an agent for its supervisors to connect to."""

    def __init__(self, spec: JobSpec, variables: Mapping[str, str]) -> None:
        self._spec, self._variables = spec, variables
        self._ranks: MpiSpawner | None = None
        self._cleanup = contextlib.ExitStack()
        names = [host.name for host in spec.hosts]
        request: dict[str, object] = {"address": variables[supervisor.LAUNCHER]}
        # A job that goes on without a host must not leave workers there that still write.
        request["needs_heartbeats"] = bool(spec.cluster and spec.cluster.min_workers)
        self._links = self._cleanup.enter_context(open_links(names, request, variables))

    def check(self, server: ControlServer) -> None:
        for link in self._links:
            if link.fault:
                raise LaunchError(link.fault)
        if self._ranks:
            self._ranks.check(server)
        elif all(link.hello is not None for link in self._links):
            self._ranks = MpiSpawner(self._spec, self._variables)

    def lost_hosts(self) -> Collection[str]:
        return [link.host for link in self._links if link.fault]

    def stop(self, has_succeeded: bool) -> None:
        with self._cleanup:
            if self._ranks:
                self._ranks.stop(has_succeeded)


def start_spawner(spec: JobSpec, variables: Mapping[str, str]) -> Spawner:
    if spec.cluster:
        return ClusterSpawner(spec, variables)
    return (MpiSpawner if spec.backend == "mpi" else ShmSpawner)(spec, variables)


def _program_variable(spec: JobSpec, arguments: Sequence[str]) -> dict[str, str]:
    hosts = [(host.workers, host.thread_variables()) for host in spec.hosts]
    ignored = [n for n in supervisor.FORWARDED if signal.getsignal(n) == signal.SIG_IGN]
    program = {"arguments": arguments, "hosts": hosts, "ignored": ignored}
    return {supervisor.PROGRAM: json.dumps(program | {"outlives_mpiexec": spec.max_restarts > 0})}


def _start(
    starter: Sequence[str], variables: Mapping[str, str], output: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Deaf to the signals that a scheduler sends to every process: only workers may act on them."""
    return subprocess.Popen(
        [*starter, sys.executable, "-P", supervisor.__file__],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        # Open MPI gives each rank a process group, which its own terminal would stop for reading.
        start_new_session=bool(starter),
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.FORWARDED),
    )
