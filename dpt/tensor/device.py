"""The open devices, and the process's default."""

import contextlib
import functools
import math
import pkgutil
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from collectives import environment
from dpt.ir.op import DType, Op
from dpt.tensor import plugin

Array: TypeAlias = Any
"""An array of NumPy, or of a device's own library."""

ALIGNMENT = 64
ENTRY_POINTS = "dpt.devices"


class Device(plugin.Device):
    """A device as the engine uses it."""

    gains_by_halves = True
    """Whether its matrix products are much faster in 16 bits."""

    def holds(self, array: object) -> bool:
        return isinstance(array, self.xp.ndarray)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.working():
            return self.xp.empty(shape, dtype)

    def evaluate(
        self, op: Op, arrays: Sequence[Array], attrs: dict[str, Any], dtypes: Sequence[DType]
    ) -> list[Array]:
        with self.working():
            return op.evaluate_all(self.xp, arrays, attrs, dtypes)

    def take(self, array: Array) -> Array:
        """The array on this device, from wherever it is."""
        return array if self.holds(array) else self.upload(to_host(array))

    def __repr__(self) -> str:
        return f"Device({self.name})"


class _Host(Device):
    name, xp, backend = "cpu", np, "dpt.backends.cpu.lowering:CpuBackend"
    gains_by_halves = False

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


class _Plugged(Device):
    """Another package's device, whose own names must never clash with the engine's."""

    def __init__(self, device: plugin.Device) -> None:
        self.plugin = device
        self.name, self.xp, self.backend = device.name, device.xp, device.backend

    def upload(self, array: np.ndarray) -> Array:
        return self.plugin.upload(array)

    def download(self, array: Array) -> np.ndarray:
        return self.plugin.download(array)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self.plugin.working()


HOST: Device = _Host()
_opened = {HOST.name: HOST}
_default: Device | None = None


def default_device() -> Device:
    return _default or make_default(open_device(environment.requested_device()))


def make_default(device: Device) -> Device:
    global _default
    _default = device
    return device


def device_of(array: Array) -> Device:
    if isinstance(array, np.ndarray):
        return HOST
    return next((device for device in _opened.values() if device.holds(array)), HOST)


def to_host(array: Array) -> np.ndarray:
    return device_of(array).download(array)


@functools.cache
def open_device(name: str) -> Device:
    """`name` is "cpu", or a kind of device with or without a number: "gpu", "gpu:1"."""
    if name in _opened:
        return _opened[name]
    kind, colon, number = name.partition(":")
    if colon and not number.isdecimal():
        raise ValueError(f"The device {name!r} needs a number after its colon, as in 'gpu:0'.")
    device = _device_class(kind, name)(int(number) if colon else None)
    if not isinstance(device, Device):
        device = _Plugged(device)
    return _opened.setdefault(device.name, device)


def _device_class(kind: str, name: str) -> Any:
    if kind == "gpu":
        return pkgutil.resolve_name("dpt.backends.cuda.device:Gpu")
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    plugins = entry_points(group=ENTRY_POINTS)
    if kind not in plugins.names:
        known = ", ".join(map(repr, ["cpu", "gpu", *sorted(plugins.names)]))
        raise ValueError(f"There is no device {name!r}; choose from {known}.")
    return plugins[kind].load()
