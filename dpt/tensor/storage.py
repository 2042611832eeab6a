"""Where the elements of a tensor are kept between ops."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from dpt.ir.op import DType
from dpt.tensor.device import HOST, Array, Device, device_of


class Source(Protocol):
    """Elements that can be read. Nobody may change the array that `read` returns."""

    shape: tuple[int, ...]
    dtype: DType

    def read(self) -> np.ndarray: ...


class Storage:
    """A value that eager code replaces and that compiled steps update in place.

    Steps work on a buffer that never moves. Eager code never sees that buffer, only snapshots of
    it, so nothing that a user holds is overwritten by a later step. The value is copied to a
    device when it is first wanted there.
    """

    agreed_by: object = None
    """The group of workers, and the layout, in which all are known to hold this same value."""
    collect: Callable[[], Array] | None = None
    """While the value is scattered in the workers' parts, the way to get it back."""
    _holder: Device | None = None
    """The device whose buffer is up to date."""
    _buffers: dict[Device, Array] | None = None
    _parts: dict[Hashable, "Storage"] | None = None

    def __init__(self, array: Array) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype: DType = array.dtype
        self._snapshots = {device_of(array): array}

    @classmethod
    def blank(cls, shape: tuple[int, ...], dtype: DType) -> "Storage":
        return cls(np.broadcast_to(np.zeros((), dtype), shape))

    def read(self) -> np.ndarray:
        return self.on(HOST)

    def on(self, device: Device) -> Array:
        if self.collect:
            self.write(self.collect())
        if not self._snapshots:
            # Straight there: with a snapshot beside each buffer, saving would need twice the room.
            assert self._buffers and self._holder
            with device.working():
                self._snapshots[device] = device.take(self._buffers[self._holder]).copy()
        elif device not in self._snapshots:
            self._snapshots[device] = device.take(self.anywhere())
        return self._snapshots[device]

    def anywhere(self) -> Array:
        """The value, on the device where it was made."""
        if self.collect:
            self.write(self.collect())
        if self._snapshots:
            return next(iter(self._snapshots.values()))
        assert self._holder
        return self.on(self._holder)

    def write(self, array: Array) -> None:
        self._snapshots = {device_of(array): array}
        self.agreed_by = self.collect = self._holder = None

    def buffer(self, device: Device = HOST) -> Array:
        """The current value, for a step to use. Call `changed` before writing to it."""
        self._buffers = self._buffers or {}
        if device not in self._buffers:
            self._buffers[device] = device.empty(self.shape, self.dtype)
        if self._holder is not device:
            with device.working():
                self._buffers[device][...] = device.take(self.anywhere())
            self._holder = device
        return self._buffers[device]

    def changed(self) -> None:
        self._snapshots.clear()

    def part(self, key: Hashable, shape: tuple[Any, ...] = ()) -> "Storage":
        """Where this worker keeps one shard of the value while it is scattered."""
        self._parts = self._parts or {}
        if key not in self._parts:
            self._parts[key] = Storage.blank(shape, self.dtype)
        return self._parts[key]
