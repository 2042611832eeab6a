"""Where the elements of a tensor are kept between ops."""

import operator
import threading
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from collectives.mappings import discard_pages
from dpt.ir.op import DType
from dpt.tensor.device import HOST, Array, Device, device_of
from dpt.tensor.lazy import Lazy
from dpt.tensor.pending import Pending, limit_wait

_SNAPSHOTS = operator.attrgetter("_snapshots")
_latest_write = object()

shared_state_lock = threading.RLock()
"""Held while shared values change, so that another thread's snapshot waits for the new ones."""


class Source(Protocol):
    """Elements that can be read. Nobody may change the array that `read` returns."""

    shape: tuple[int, ...]
    dtype: DType

    def read(self) -> np.ndarray: ...


class ShardStore(Protocol):
    def gather(self, storage: "Storage") -> None: ...

    def rows(self, storage: "Storage", span: slice) -> np.ndarray: ...


class SharedValue(Protocol):
    def snapshot(self) -> np.ndarray: ...


class Deferred(Protocol):
    """Writes to a tensor that have not been carried out yet, or a `Pending` result."""

    source: str
    """The user's line that made the last, if they are recorded."""

    def finish(self) -> Any:
        """The tensor's elements after them: an array, or a value of the program being recorded."""


class Storage:
    """A value that eager code replaces and that compiled steps update in place.

    Steps work on a buffer that never moves. Eager code never sees that buffer, only snapshots of
    it, so nothing that a user holds is overwritten by a later step. The value is copied to a
    device when it is first wanted there.
    """

    version = 0
    """Counts the writes from outside steps, after which other workers may hold another value."""
    sharded_in: ShardStore | None = None
    """The runtime's store, while that has the value in shards and this has none."""
    shared_in: SharedValue | None = None
    """Where the value is, while a host's workers have one copy of it."""
    deferred: Deferred | None = None
    """What will give the value, while this has none."""
    lazy: Lazy | None = None
    """Likewise, under `LazyGuard`. It can give some rows without the others."""
    _holder: Device | None = None
    """The device whose buffer is up to date."""
    _buffers: dict[Device, Array] | None = None

    def __init__(self, array: Array | Lazy) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype: DType = array.dtype
        self._hold(array)

    def _hold(self, array: Array | Lazy) -> None:
        self._snapshots: dict[Device, Array]
        if type(array) is np.ndarray:
            self._snapshots, self.lazy = {HOST: array}, None
        elif isinstance(array, Lazy):
            self._snapshots, self.lazy = {}, array
        elif isinstance(array, Pending):
            self._snapshots, self.lazy, self.deferred = {}, None, array
            limit_wait(self)
        else:
            self._snapshots, self.lazy = {device_of(array): array}, None

    @classmethod
    def blank(cls, shape: tuple[int, ...], dtype: DType) -> "Storage":
        return cls(np.broadcast_to(np.zeros((), dtype), shape))

    @property
    def held_bytes(self) -> int:
        """The most that it takes of the host's memory. One number that is broadcast takes none."""
        self.catch_up()
        arrays = (held.get(HOST) for held in (self._snapshots, self._buffers or {}))
        return sum(x.nbytes for x in arrays if x is not None and any(x.strides))

    def read(self) -> np.ndarray:
        return self.on(HOST)

    def on(self, device: Device) -> Array:
        if self.deferred:
            self.catch_up()
        if self.lazy:
            self._hold(self.lazy.read())
        if self.sharded_in:
            return device.take(self.rows(slice(0, self.shape[0])))
        if shared := self.shared_in:
            if (snapshot := self._snapshots.get(device)) is not None:
                return snapshot
            with shared_state_lock:
                if HOST not in self._snapshots:
                    self._snapshots[HOST] = shared.snapshot()
                return self._snapshots.setdefault(device, device.take(self._snapshots[HOST]))
        if not self._snapshots:
            # Straight there: with a snapshot beside each buffer, saving would need twice the room.
            assert self._buffers and self._holder
            with device.working():
                self._snapshots[device] = device.take(self._buffers[self._holder]).copy()
        elif device not in self._snapshots:
            self._snapshots[device] = device.take(self.anywhere())
        return self._snapshots[device]

    def rows(self, span: slice) -> np.ndarray:
        """Some of them. Like any read of a weight that stays sharded, it needs all workers."""
        if self.sharded_in:
            return self.sharded_in.rows(self, span)
        return self.lazy.rows(span) if self.lazy else HOST.take(self.anywhere()[span])

    def anywhere(self) -> Array:
        """The value, on the device where it was made."""
        if self.deferred:
            self.catch_up()
        if self._snapshots:
            return next(iter(self._snapshots.values()))
        return self.on(self._holder or HOST)

    def peek(self) -> np.ndarray:
        """As `read`, but it takes no snapshot, so the next step may change what it returns."""
        if self.lazy:
            return self.lazy.read()
        if self._buffers and self._holder and not self._snapshots:
            return HOST.take(self._buffers[self._holder])
        return self.read() if HOST in self._snapshots else HOST.take(self.anywhere())

    def move_to_buffer(self) -> None:
        """If steps have a buffer for the value, keep no second copy until the next of them."""
        if self._buffers and len(self._buffers) == 1:
            self.buffer(*self._buffers)
            self.changed()

    def gathered(self) -> "Storage":
        """Itself, made whole unless it stays sharded. All workers must call this."""
        if self.sharded_in:
            self.sharded_in.gather(self)
        return self

    def write(self, array: Array | Lazy) -> None:
        self._hold(array)
        self.count_write()
        self.sharded_in = self.shared_in = self._holder = self.deferred = None

    def defer(self, writes: Deferred) -> None:
        """A write, whose value is worked out when it is first wanted."""
        self._snapshots, self.lazy = {}, None
        self.count_write()
        self.deferred = writes
        self.sharded_in = self.shared_in = self._holder = None

    def count_write(self) -> None:
        """Nothing else may raise `version`, which steps read only once `latest_write` moves."""
        global _latest_write
        self.version += 1
        _latest_write = object()

    def catch_up(self) -> None:
        if writes := self.deferred:
            array = writes.finish()
            self._snapshots, self.deferred = {device_of(array): array}, None

    def buffer(self, device: Device = HOST) -> Array:
        """The current value, for a step to use. Call `changed` before writing to it."""
        self._buffers = self._buffers or {}
        if device not in self._buffers:
            self._buffers[device] = device.empty(self.shape, self.dtype)
        if self._holder is not device:
            with device.working():
                self._buffers[device][...] = device.take(self.anywhere())
            self._holder, self.shared_in = device, None
        return self._buffers[device]

    def settle(self, device: Device) -> None:
        """Have the value in that buffer. If it has to be copied there, the original is dropped."""
        if self._holder is not device:
            self.buffer(device)
            self.changed()

    def changed(self) -> None:
        self._snapshots.clear()

    def hand_over(self, store: ShardStore) -> None:
        """Drop the value, which `store` now has in shards."""
        self.sharded_in, self.shared_in = store, None
        self._drop_value()

    def free_buffer(self, device: Device) -> bool:
        """After `hand_over`. Returns whether there was one, to which plans may still point."""
        return device is not HOST and (self._buffers or {}).pop(device, None) is not None

    def share(self, value: SharedValue) -> None:
        """Drop the value, in favour of the one that this host's workers share."""
        self.sharded_in, self.shared_in = None, value
        self._drop_value()

    def _drop_value(self) -> None:
        self._snapshots = {}
        self._holder = self.deferred = self.lazy = None
        if self._buffers and HOST in self._buffers:  # plans may point to it, so it has to stay
            discard_pages(self._buffers[HOST])


def latest_write() -> object:
    """The same object for as long as no storage's version changes."""
    return _latest_write


def all_changed(storages: Iterable[Storage]) -> None:
    """`changed` for each. Most have not been read since the last step, and cost no Python call."""
    for storage in filter(_SNAPSHOTS, storages):
        storage.changed()
