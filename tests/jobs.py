"""Runs Python programs as real jobs, in each of the ways that dpt can be started."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ROOT = Path(__file__).resolve().parent.parent

LAUNCHED = ("shm", "mpi")
WAYS = (*LAUNCHED, "cpu_num")
IS_OPEN_MPI = (BIN / "ompi_info").exists()

# Open MPI would refuse root, and more ranks than cores.
_LENIENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def command(program, workers, way):
    """The arguments and extra variables that run `python *program`."""
    program = [str(word) for word in program]
    if way == "cpu_num":
        return [sys.executable, *program], {"CPU_NUM": str(workers)}
    if way == "mpiexec":
        return [str(BIN / "mpiexec"), "-n", str(workers), sys.executable, *program], _LENIENT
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


def await_status(processes, *statuses, seconds=30):
    """Wait until each of psutil's `processes` has one of `statuses`."""
    deadline = time.monotonic() + seconds
    while others := [process for process in processes if _status(process) not in statuses]:
        assert time.monotonic() < deadline, others
        time.sleep(0.02)


def await_end(processes, seconds=30):
    await_status(processes, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, seconds=seconds)


def _status(process):
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
