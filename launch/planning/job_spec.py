"""The job spec: a job's program, its workers, and what each of them is given."""

import itertools
import os
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from collectives import cores, environment

from .. import mpiexec


@dataclass(frozen=True)
class Host:
    name: str
    workers: int
    cores: int
    gpus: int = 0
    """How many GPUs the workers are given, or 0 for the CPU."""

    def thread_variables(self) -> dict[str, str]:
        if cores.bitwise_shards():  # a matrix product's rounding depends on the thread count
            return cores.thread_variables(1)
        return cores.thread_variables(cores.threads_per_worker(self.workers, self.cores))


class HostSource(Protocol):
    """Where a job's hosts came from; see `Cluster`."""

    @property
    def min_workers(self) -> int | None: ...

    def slots(self) -> object: ...

    def allocate(
        self, first: str, suspects: Collection[str], is_cancelled: Callable[[], bool]
    ) -> list[Host]: ...


@dataclass(frozen=True)
class JobSpec:
    program: Sequence[str]
    """Each worker runs `python *program`."""
    hosts: Sequence[Host]
    backend: str
    cluster: HostSource | None
    """With one, the hosts are reached through mpiexec. Otherwise the only one is this machine."""
    grace_seconds: float
    max_restarts: int
    log_folder: Path | None

    @property
    def workers(self) -> int:
        return sum(host.workers for host in self.hosts)

    def variables(self) -> dict[str, str]:
        """The environment that all workers have in common."""
        return {
            "PYTHONBREAKPOINT": "dpt_launch.worker.debugger.set_trace",
            **mpiexec.outside_any_job(),
            environment.BACKEND: self.backend,
            environment.DEVICE: "gpu" if self.hosts[0].gpus else "cpu",
            environment.MAX_RESTARTS: str(self.max_restarts),
            "WORLD_SIZE": str(self.workers),
            "PYTHONUNBUFFERED": "1",
        }

    def hosts_by_rank(self) -> list[str]:
        return [host.name for host in self.hosts for _ in range(host.workers)]

    def name_rank(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts_by_rank()[rank]}" if self.cluster else f"rank {rank}"

    def describe(self) -> str:
        timeout, ranks = environment.timeout(), itertools.count()
        lines = [
            f"program   python {shlex.join(self.program)}",
            f"workers   {self.workers}",
            f"backend   {self.backend}",
            *(f"host      {host.name}, usable cores: {host.cores}" for host in self.hosts),
            f"timeout   {f'{timeout:g} s' if timeout else 'none'}",
            f"restarts  {self.max_restarts}",
        ]
        for host in self.hosts:
            variables = {**os.environ, **host.thread_variables()}
            threads = next(filter(None, map(variables.get, cores.THREAD_VARIABLES)))
            for local_rank in range(host.workers):
                gpu = 0 if environment.may_share_gpu() else local_rank
                device = f"gpu:{gpu}" if host.gpus else "cpu"
                lines.append(
                    f"{f'rank {next(ranks)}':<9} {host.name}, {device}, threads: {threads}"
                )
        return "\n".join(lines)
