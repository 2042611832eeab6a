"""The mpiexec that goes with mpi4py's library, and its command lines."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from collectives import environment

# These describe one host, one login, or a rank in another job.
_HOST_SPECIFIC = re.compile(
    r"HOST(NAME)?|DISPLAY|XAUTHORITY|TMP|TEMP|TMPDIR|KRB5CCNAME|LOCAL_(RANK|WORLD_SIZE)|NCCL_HOSTID"
    r"|(SSH|DBUS|XDG_RUNTIME|XDG_SESSION|SLURMD?|PBS|LSB|PMIX?|OMPI_COMM_WORLD)_.*"
)
_SCHEDULED = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_GPUS = "CUDA_VISIBLE_DEVICES"


class LaunchError(Exception):
    """The error of a job that could not be started, or that mpiexec gave up on."""


def find_mpiexec() -> str:
    """Looks where mpi4py looks for the library, in the same order."""
    chosen = [Path(entry) for entry in os.environ.get("MPI4PY_LIBMPI", "").split(":") if entry]
    beside = [(path if path.is_dir() else path.parent).parent / "bin" for path in chosen]
    for folder in [*beside, None] if chosen else [Path(sys.executable).parent, None]:
        if mpiexec := shutil.which("mpiexec", path=folder):
            return mpiexec
    raise LaunchError("no mpiexec was found. Load your cluster's MPI, or `pip install mpich`.")


def outside_any_job() -> dict[str, str]:
    """This process's environment, less its rank in a job that it may be a worker of."""
    ranks = (*environment.MEMBERSHIP_VARIABLES, "RANK", "PMI_RANK")
    # Under Slurm each mpiexec is a job step, and steps that may not overlap wait for each other.
    overlap = {"SLURM_OVERLAP": "1"} if "SLURM_JOB_ID" in os.environ else {}
    return overlap | {name: value for name, value in os.environ.items() if name not in ranks}


def on_hosts(
    workers: Mapping[str, int], variables: Mapping[str, str]
) -> tuple[list[str], Mapping[str, str]]:
    """The command, which `ps` shows to every user and so holds no values, and its environment."""
    command, names = command_for(workers), _exported(variables)
    if _is_open_mpi(command[0]):
        return [*command, *(word for name in names for word in ("-x", name))], variables
    # With a list, MPICH 5 overlooks the last variable of its environment.
    return [command[0], "-genvlist", ",".join(names), *command[1:]], {**variables, "DPT_LAST": ""}


def stop(mpiexec: subprocess.Popen[bytes], seconds: float) -> None:
    """Give it this long to end by itself, then kill it and its helpers, such as ssh."""
    try:
        mpiexec.wait(seconds)
    except subprocess.TimeoutExpired:
        import psutil  # slow to load, and seldom needed

        helpers = psutil.Process(mpiexec.pid).children()
        mpiexec.kill()
        mpiexec.wait()
        for helper in helpers:
            with contextlib.suppress(psutil.Error):
                helper.kill()


def command_for(workers: Mapping[str, int]) -> list[str]:
    """Hosts are filled in order. No rank is bound to a core, which would starve its threads."""
    command = [find_mpiexec()]
    if _is_open_mpi(command[0]):
        command += ["--allow-run-as-root", "--map-by", "slot:oversubscribe", "--bind-to", "none"]
    hosts = ",".join(f"{name}:{count}" for name, count in workers.items())
    return [*command, "-host", hosts, "-n", str(sum(workers.values()))]


def _exported(variables: Mapping[str, str]) -> Collection[str]:
    # A scheduler gives each host its own GPUs, and a UUID names a GPU of one host.
    is_scheduled = any(name in variables for name in _SCHEDULED)
    has_own_gpus = is_scheduled or "GPU-" in variables.get(_GPUS, "")
    return [
        name
        for name in variables
        if name.isidentifier()
        and not _HOST_SPECIFIC.fullmatch(name)
        and not (name == _GPUS and has_own_gpus)
    ]


@functools.cache
def _is_open_mpi(mpiexec: str) -> bool:
    about = subprocess.run(
        [mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    return re.search(rb"Open ?MPI|OpenRTE", about.stdout) is not None
