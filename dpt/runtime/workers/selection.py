"""Chooses who runs a step: the launched workers, this process and its pool, or it alone."""

import functools
import os

from collectives import environment
from collectives.world import connect
from dpt.runtime.workers.group import Workers
from dpt.runtime.workers.pool import LocalPool
from dpt.tensor.device import HOST, Device
from dpt.tensor.mode import current_device
from launch import cores

_pools: dict[int, LocalPool] = {}


def current_workers(count: int | None = None) -> Workers:
    """`count` takes the place of CPU_NUM. A launcher overrides both."""
    device = current_device()
    if _is_launched() or device is not HOST:  # CPU_NUM counts processor cores
        return launched_workers(device)
    size = count or cores.cpu_num() or 1
    if size == 1:
        return launched_workers(device)
    pool = _pools.get(size)
    if pool is None or not pool.is_open or pool.owner != os.getpid():
        pool = _pools[size] = LocalPool(size)
    return pool


@functools.cache
def launched_workers(device: Device) -> Workers:
    """Without a launcher, this process alone."""
    return Workers(connect(), device)


@functools.cache
def _is_launched() -> bool:
    return environment.membership() is not None
