"""How many workers to start, and how many threads each may use."""

import os
from pathlib import Path

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
MOST_WORKERS = 1024
BITWISE_SHARDS = "DPT_BITWISE_SHARDS"

_OWN_GROUPS = Path("/proc/self/cgroup")
# By controller, which version 2 of control groups leaves unnamed.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, within the quotas of its control groups."""
    cores = len(os.sched_getaffinity(0))
    for controller, files in _QUOTA_FILES.items():
        for group in _own_groups(controller):
            folder = cgroups / controller / group
            if os.access(folder / files[0], os.R_OK):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def _own_groups(controller: str) -> list[Path]:
    """This process's group and those above it, any of which may set a quota."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            return [group, *group.parents]
    return [Path()]


def parse_worker_count(text: str, origin: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) <= MOST_WORKERS:
        raise ValueError(
            f"{origin} must be a whole number of workers from 1 to {MOST_WORKERS}, not {text!r}."
        )
    return int(text)


def cpu_num() -> int | None:
    """The worker count that CPU_NUM asks for, if it is set."""
    text = os.environ.get("CPU_NUM", "")
    return parse_worker_count(text, "CPU_NUM") if text.strip() else None


def bitwise_shards() -> int | None:
    """The fixed number of shards that bitwise mode cuts each batch into, if it is on."""
    text = os.environ.get(BITWISE_SHARDS, "")
    return parse_worker_count(text, BITWISE_SHARDS) if text.strip() else None


def threads_per_worker(workers: int, cores: int | None = None) -> int | None:
    """Each worker's share of the cores, or None if the user has set a thread count."""
    if any(os.environ.get(name) for name in THREAD_VARIABLES):
        return None
    return max(1, (cores or usable_cores()) // workers)


def thread_variables(threads: int | None) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}
