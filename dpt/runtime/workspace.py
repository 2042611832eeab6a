"""Memory that all plans share, since only one runs at a time. It grows to the largest need."""

import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from dpt.tensor.device import HOST, Array, Device


class Tenant(Protocol):
    def evict(self) -> None:
        """Drop every view of the workspace, which is about to be replaced."""


class Workspace:
    def __init__(
        self, allocate: Callable[[int], Array] | None = None, device: Device = HOST
    ) -> None:
        """Without `allocate`, the memory is this process's own."""
        self._allocate = allocate or (lambda count: device.empty((count,), np.dtype(np.uint8)))
        # The host's pages cost nothing until they are touched, so growing in big steps is free.
        self._growth = 2 if device is HOST else 1
        self._bytes: Array = device.empty((0,), np.dtype(np.uint8))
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
