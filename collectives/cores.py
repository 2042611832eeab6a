"""Worker counts, the usable cores, and each worker's share of them."""

import os
import re
from pathlib import Path

MOST_WORKERS = 1024
BITWISE_SHARDS = "DPT_BITWISE_SHARDS"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

_OWN_GROUPS = Path("/proc/self/cgroup")
# By controller, which version 2 of control groups leaves unnamed.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), pid: int = 0) -> int:
    """The cores that a process may run on, within the quotas of this one's control groups."""
    cores = len(os.sched_getaffinity(pid))
    for controller, files in _QUOTA_FILES.items():
        for group in own_groups(controller):
            folder = cgroups / controller / group
            if os.access(folder / files[0], os.R_OK):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def own_groups(controller: str) -> list[Path]:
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
    text = os.environ.get("CPU_NUM", "").strip()
    return parse_worker_count(text, "CPU_NUM") if text else None


def bitwise_shards() -> int | None:
    """The fixed number of shards that bitwise mode cuts each batch into, if it is on."""
    text = os.environ.get(BITWISE_SHARDS, "")
    return parse_worker_count(text, BITWISE_SHARDS) if text.strip() else None


def threads_per_worker(workers: int, cores: int | None = None) -> int | None:
    """Each worker's share of the cores, or None if the user has set a thread count."""
    if any(map(os.environ.get, THREAD_VARIABLES)):
        return None
    return max(1, (cores or usable_cores()) // workers)


def thread_variables(threads: int | None) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(threads)) if threads else {}


def take_share() -> None:
    """Limit this rank's threads, unless the user or a launcher has."""
    if any(map(os.environ.get, THREAD_VARIABLES)):
        return
    import threadpoolctl

    threads = share()
    os.environ.update(thread_variables(threads))  # for libraries yet to load
    threadpoolctl.threadpool_limits(threads)


def share() -> int:
    """A rank may be bound to its own cores already, so it is its parent's that are divided."""
    pool = usable_cores(pid=os.getppid())
    pool = min(pool, int(os.environ.get("SLURM_CPUS_ON_NODE") or pool))
    return max(1, min(usable_cores(), pool // _ranks_on_host()))


def _ranks_on_host() -> int:
    for name in ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]  # 2(x3),1
    return by_node[int(os.environ.get("SLURM_NODEID", 0))] if by_node else 1
