"""Memory that all plans share, since only one runs at a time. It grows to the largest need."""

import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from collectives.group import ProcessGroup
from dpt.tensor.device import HOST, Array, Device

_BYTE = np.dtype(np.uint8)


class Tenant(Protocol):
    def evict(self) -> None:
        """Drop every view of the workspace, which is about to be replaced."""


def is_shared(device: Device, comm: ProcessGroup) -> bool:
    return comm.shares_memory and device is HOST


class Workspace:
    def __init__(self, device: Device = HOST, comm: ProcessGroup | None = None) -> None:
        """The workers of `comm` all see the same memory, if `is_shared`."""
        self._allocate: Callable[[int], Array] = lambda count: device.empty((count,), _BYTE)
        if comm and is_shared(device, comm):
            self._allocate = comm.allocate_shared
        # The host's pages cost nothing until they are touched, so growing in big steps is free.
        self._growth = 2 if device is HOST else 1
        self._bytes: Array = device.empty((0,), _BYTE)
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    def reserve(self, nbytes: int, tenant: Tenant) -> Array:
        """So many bytes, valid until the tenant is evicted."""
        if nbytes > len(self._bytes):
            for other in list(self._tenants):
                other.evict()
            size = max(nbytes, self._growth * len(self._bytes))
            self._bytes = self._bytes[:0].copy()  # let go first, so that both need not fit
            self._bytes = self._allocate(size)
        self._tenants.add(tenant)
        return self._bytes[:nbytes]
