"""The group of all workers in this process's job, connected on first use."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from typing import TYPE_CHECKING

from collectives import environment
from collectives.handshake import CollectiveError
from collectives.health import exits

if TYPE_CHECKING:
    from collectives.communicator import Communicator
    from collectives.group import ProcessGroup


def init(backend: str | None = None) -> Communicator:
    """The communicator of all workers. Without a launcher its size is 1.

    `backend` is "shm", "mpi" or "nccl". The default is the launcher's: "shm" under dpt-launch, and
    "mpi" under `dpt-launch --backend mpi`, mpiexec and srun; or "nccl" if DPT_DEVICE is "gpu".
    Later calls return the same object.
    """
    count = os.environ.get("CPU_NUM", "").strip()
    if environment.membership() is None and count not in ("", "1"):
        warnings.warn(
            f"CPU_NUM={count} applies only to dpt's steps, so this communicator has size 1. Start "
            "the script with dpt-launch.",
            RuntimeWarning,
            stacklevel=2,
        )
    return connect(backend)


def connect(backend: str | None = None) -> ProcessGroup:
    """What `init` returns, for the engine, which sees to CPU_NUM itself."""
    member = environment.membership()
    usual = "nccl" if environment.requested_device() == "gpu" else _host_backend(member)
    backend = backend or environment.requested_backend() or usual
    if backend not in environment.BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}; choose from {environment.BACKENDS}.")
    group = _connect(backend, member)
    if member and member.size > 1:
        environment.claim(member)
    return group


def _host_backend(member: environment.Membership | None) -> str:
    return "mpi" if member and member.shm_address is None else "shm"


@functools.cache
def _connect(backend: str, member: environment.Membership | None) -> ProcessGroup:
    # These bring NumPy, which a launcher would otherwise have to wait for.
    from collectives.group import LoneGroup
    from collectives.mpi.group import MpiGroup
    from collectives.shm.group import ShmGroup, share_host

    if member is None or member.size == 1:
        return LoneGroup(backend)
    if backend == "nccl":
        from collectives.nccl.group import NcclGroup

        return NcclGroup(_connect(_host_backend(member), member))
    if member.shm_address is None:
        if backend == "mpi":
            group = MpiGroup(member)
            environment.mpi_local_rank = group.local_rank
            return group
        return share_host(_connect("mpi", member))
    if backend == "mpi":
        raise CollectiveError(
            "These workers were not started through MPI. Run `dpt-launch --backend mpi`."
        )
    return ShmGroup(member.shm_address, member.rank, member.size)


def connect_to_leave(has_raised: bool = False) -> None:
    """mpiexec overlooks a rank that ends before it connects, and lets its peers wait for ever."""
    member = environment.membership()
    if "mpi4py.MPI" in sys.modules or member is None or member.size == 1:
        return
    from collectives.mpi.group import MpiGroup, abort_at_exit

    exits.lift_limit()
    group = MpiGroup(member, is_leaving=True)
    if has_raised:
        abort_at_exit()
    group.leave()


environment.ask_local_rank = lambda: connect("mpi").local_rank

if (_member := environment.membership()) and _member.size > 1:
    exits.watch()
    if environment.is_mpiexec_rank():
        exits.at_exit(lambda: connect_to_leave(has_raised=hasattr(sys, "last_value")))
