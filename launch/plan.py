"""What a job is to be: its program, its workers, and what each of them is given."""

import os
import shlex
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from collectives import environment
from launch import cores

DEFAULT_GRACE_SECONDS = 30.0


@dataclass(frozen=True)
class Plan:
    program: Sequence[str]
    """Each worker runs `python *program`."""
    workers: int
    backend: str
    gpus: int = 0
    """How many GPUs the workers are dealt, or 0 for the CPU."""
    grace_seconds: float = DEFAULT_GRACE_SECONDS
    max_restarts: int = 0
    log_folder: Path | None = None

    def variables(self) -> dict[str, str]:
        """The environment that all workers have in common."""
        # A matrix product's rounding depends on the thread count.
        threads = 1 if cores.bitwise_shards() else cores.threads_per_worker(self.workers)
        outer_job = (*environment.PLACE_VARIABLES, "RANK", "PMI_RANK")
        return {
            "PYTHONBREAKPOINT": "launch.debugger.set_trace",
            **{name: value for name, value in os.environ.items() if name not in outer_job},
            **cores.thread_variables(threads),
            environment.BACKEND: self.backend,
            environment.DEVICE: "gpu" if self.gpus else "cpu",
            "WORLD_SIZE": str(self.workers),
            "PYTHONUNBUFFERED": "1",
        }

    def describe(self) -> str:
        variables, host = self.variables(), socket.gethostname()
        threads = next(filter(None, map(variables.get, cores.THREAD_VARIABLES)))
        timeout = environment.timeout()
        lines = [
            f"program   python {shlex.join(self.program)}",
            f"workers   {self.workers}",
            f"backend   {self.backend}",
            f"host      {host}, usable cores: {cores.usable_cores()}",
            f"timeout   {f'{timeout:g} s' if timeout else 'none'}",
            f"restarts  {self.max_restarts}",
        ]
        for rank in range(self.workers):
            card = 0 if environment.may_share_gpu() else rank
            device = f"gpu:{card}" if self.gpus else "cpu"
            lines.append(f"{f'rank {rank}':<9} {host}, {device}, threads: {threads}")
        return "\n".join(lines)
