"""Runs Python programs as real jobs, in each of the ways that dpt can be started."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parent.parent

LAUNCHED = ("shm", "mpi")
WAYS = (*LAUNCHED, "cpu_num")


def command(program, workers, way):
    """The arguments and extra variables that run `python *program`."""
    program = [str(word) for word in program]
    if way == "cpu_num":
        return [sys.executable, *program], {"CPU_NUM": str(workers)}
    if way == "mpiexec":
        return [str(BIN / "mpiexec"), "-n", str(workers), sys.executable, *program], {}
    return [str(BIN / "dpt-launch"), "-n", str(workers), "--backend", way, *program], {}


def run(program, workers=1, way="shm", env=None, check=True, timeout=120, **options):
    """`way` is one of WAYS, or "mpiexec". Unless `check` is off, the job must succeed."""
    arguments, variables = command(program, workers, way)
    job = subprocess.run(
        arguments,
        env={**os.environ, "PYTHONPATH": str(ROOT), **variables, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )
    assert not check or job.returncode == 0, f"status {job.returncode}\n{job.stdout}\n{job.stderr}"
    return job
