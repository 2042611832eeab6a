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


class Workspace:
    def __init__(self, device: Device = HOST, comm: ProcessGroup | None = None) -> None:
        """The workers of `comm` all see the same memory, if their host and device allow that."""
        self._allocate: Callable[[int], Array]
        if comm and comm.shares_memory and device is HOST:
            self.is_shared, self._allocate = True, comm.allocate_shared
        else:
            self.is_shared, self._allocate = False, lambda count: device.empty((count,), _BYTE)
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
