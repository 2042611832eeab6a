"""The cores that a worker may use, and its share of them when no dpt-launch has set one."""

import os
import re
from pathlib import Path

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

_OWN_GROUPS = Path("/proc/self/cgroup")
# By controller, which version 2 of control groups leaves unnamed.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), pid: int = 0) -> int:
    """The cores that a process may run on, within the quotas of this one's control groups."""
    cores = len(os.sched_getaffinity(pid))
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


def has_thread_count() -> bool:
    return any(os.environ.get(name) for name in THREAD_VARIABLES)


def take_share() -> None:
    """Limit this rank's threads, unless the user or a launcher has."""
    if has_thread_count():
        return
    import threadpoolctl

    threads = share()
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))  # for libraries yet to load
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
