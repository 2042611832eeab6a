"""The variables through which a launcher tells a worker its rank and its settings."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from collectives import cores

BACKENDS = ("shm", "mpi", "nccl")

BACKEND = "DPT_BACKEND"
RANK = "DPT_RANK"
SIZE = "DPT_WORLD_SIZE"
SHM_ADDRESS = "DPT_SHM_ADDRESS"
DEVICE = "DPT_DEVICE"
CHECK_NAN = "DPT_CHECK_NAN"
PROFILE = "DPT_PROFILE"
SHARE_GPU = "DPT_SHARE_GPU"
TIMEOUT = "DPT_TIMEOUT"
STALL_WARNING = "DPT_STALL_WARNING"
MAX_RESTARTS = "DPT_MAX_RESTARTS"
RESTART_COUNT = "DPT_RESTART_COUNT"
PROGRESS = "DPT_PROGRESS"
STATUS_PAGE = "DPT_STATUS_PAGE"

# An sbatch script has SLURM_NTASKS although it is one process, so srun is known by its step size.
_MPI_LAUNCHERS = (
    ("PMI_RANK", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
)
_MPI_PARENTS = ("hydra_pmi_proxy", "prte", "orte", "mpiexec", "mpirun")

MEMBERSHIP_VARIABLES = (SHM_ADDRESS, *(size for _, size in _MPI_LAUNCHERS))
"""Without these, a process belongs to no job."""


@dataclass(frozen=True)
class Membership:
    rank: int
    size: int
    shm_address: str | None = None
    """Where the job's shared memory is, unless an MPI launcher started the job."""


_claimed: Membership | None = None

mpi_local_rank: int | None = None
"""What MPI said when this process connected."""
ask_local_rank: Callable[[], int]
"""Connects, and so waits for all ranks. `world` sets it, since connecting needs this module."""


def membership() -> Membership | None:
    """This process's rank in its job, or None if no launcher started it. Never communicates."""
    if _claimed:
        return _claimed
    if SHM_ADDRESS in os.environ:
        return Membership(int(os.environ[RANK]), int(os.environ[SIZE]), os.environ[SHM_ADDRESS])
    for rank, size in _MPI_LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return Membership(int(os.environ[rank]), int(os.environ[size]))
    return None


def known_local_rank(member: Membership) -> int | None:
    """This worker's number among those of its host, if that can be had without communicating."""
    if member.shm_address:  # variables of an outer launcher are not about this worker
        return member.rank
    if mpi_local_rank is not None:
        return mpi_local_rank
    # A batch script has SLURM_LOCALID too, and any launcher that it runs passes that on.
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS") == str(member.size)
    names = (*_LOCAL_RANKS, "SLURM_LOCALID") if is_task else _LOCAL_RANKS
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def is_mpiexec_rank() -> bool:
    """Whether mpiexec started this very process, rather than one of its ancestors."""
    if "PMI_RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" not in os.environ:
        return False
    try:
        return Path(f"/proc/{os.getppid()}/comm").read_text().startswith(_MPI_PARENTS)
    except OSError:
        return False


def claim(member: Membership) -> None:
    """Keep this rank for this process: programs that it starts from now on are not workers."""
    global _claimed
    _claimed = member
    for name in MEMBERSHIP_VARIABLES:
        os.environ.pop(name, None)
    if member.shm_address is None:
        cores.take_share()


def shm_variables(address: str, rank: int, size: int) -> dict[str, str]:
    return {SHM_ADDRESS: address, RANK: str(rank), SIZE: str(size)}


def requested_backend() -> str | None:
    return os.environ.get(BACKEND) or None


def requested_device() -> str:
    return os.environ.get(DEVICE, "").strip() or "cpu"


def may_share_gpu() -> bool:
    return os.environ.get(SHARE_GPU, "").strip() == "1"


def timeout() -> float | None:
    """The seconds that a rank waits for its peers before it gives up, or None for no limit."""
    return seconds_in(TIMEOUT)


def stall_warning() -> float:
    """The seconds that a rank waits for its peers before it says who is late."""
    return seconds_in(STALL_WARNING) or 60.0


def max_restarts() -> int:
    text = os.environ.get(MAX_RESTARTS, "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(f"{MAX_RESTARTS} must be a whole number of at least 0, not {text!r}.")
    return int(text)


def restart_count() -> int:
    return int(os.environ.get(RESTART_COUNT) or 0)


def progress_variable(folder: int, steps: int) -> dict[str, str]:
    """Tells a restarted job how many steps its run had taken. `folder` stands for the run."""
    return {PROGRESS: f"{folder} {steps}"}


def take_progress(folder: int) -> int:
    """Those steps, once, and 0 for any other run."""
    key, _, steps = os.environ.get(PROGRESS, "").partition(" ")
    if key != str(folder):
        return 0
    del os.environ[PROGRESS]
    return int(steps)


def parse_seconds(text: str, origin: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"{origin} must be a positive number of seconds, not {text!r}.")
    return seconds


def seconds_in(variable: str) -> float | None:
    text = os.environ.get(variable, "")
    return parse_seconds(text, variable) if text.strip() else None
