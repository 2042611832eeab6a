"""Memory that all plans share, since only one runs at a time. It grows to the largest need."""

import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from dpt.tensor.device import HOST


class Tenant(Protocol):
    def evict(self) -> None:
        """Drop every view of the workspace, which is about to be replaced."""


def private_bytes(count: int) -> np.ndarray:
    return HOST.empty((count,), np.dtype(np.uint8))


class Workspace:
    def __init__(self, allocate: Callable[[int], np.ndarray] = private_bytes) -> None:
        self._allocate = allocate
        self._bytes = np.empty(0, np.uint8)
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    def reserve(self, nbytes: int, tenant: Tenant) -> np.ndarray:
        """So many bytes, valid until the tenant is evicted."""
        if nbytes > len(self._bytes):
            for other in list(self._tenants):
                other.evict()
            # Pages cost nothing until they are touched, so growing in big steps is free.
            self._bytes = self._allocate(max(nbytes, 2 * len(self._bytes)))
        self._tenants.add(tenant)
        return self._bytes[:nbytes]
