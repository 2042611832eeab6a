"""Memory that all plans share, since only one runs at a time. It grows to the largest need."""

import sys
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from collectives.group import ProcessGroup
from dpt.tensor.device import HOST, Array, Device

_BYTE = np.dtype(np.uint8)
_MOST_SPARE_SHARED_BYTES = 4 * 2**20


class Tenant(Protocol):
    def evict(self) -> None:
        """Drop every view of the workspace, which is about to be replaced."""


def is_shared(device: Device, comm: ProcessGroup) -> bool:
    return comm.shares_memory and device is HOST


class Workspace:
    def __init__(
        self, device: Device = HOST, allocate_shared: Callable[[int], Array] | None = None
    ) -> None:
        """With `allocate_shared` several workers see the memory, and must make it grow together."""
        self._allocate = allocate_shared or (lambda count: device.empty((count,), _BYTE))
        # A process's own pages cost nothing until they are touched, so big steps are free.
        spare = _MOST_SPARE_SHARED_BYTES if allocate_shared else sys.maxsize
        self._most_spare = spare if device is HOST else 0
        self._bytes: Array = device.empty((0,), _BYTE)
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    def reserve(self, nbytes: int, tenant: Tenant) -> Array:
        """So many bytes, valid until the tenant is evicted."""
        if nbytes > len(self._bytes):
            self.evict_all()
            size = max(nbytes, len(self._bytes) + min(len(self._bytes), self._most_spare))
            self._bytes = self._bytes[:0].copy()  # let go first, so that both need not fit
            self._bytes = self._allocate(size)
        self._tenants.add(tenant)
        return self._bytes[:nbytes]

    def evict_all(self) -> None:
        for tenant in list(self._tenants):
            tenant.evict()
