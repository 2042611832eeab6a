"""Where ops and steps run."""

import operator
from dataclasses import dataclass
from typing import TypeAlias

from collectives import gpus
from dpt.tensor.device import Device, make_default, open_device
from dpt.tensor.mode import current_device


@dataclass(frozen=True)
class CustomPlace:
    """A device that another package provides: its `device_type`, and its number `device_id`."""

    device_type: str
    device_id: int = 0

    def __str__(self) -> str:
        return f"{self.device_type}:{self.device_id}"

    def __repr__(self) -> str:
        return f"Place({self})"


@dataclass(frozen=True)
class CPUPlace:
    """The host's processor and memory, as a place to run on."""

    def __str__(self) -> str:
        return "cpu"

    __repr__ = CustomPlace.__repr__


@dataclass(frozen=True)
class CUDAPlace:
    """The GPU `device_id` among those that CUDA_VISIBLE_DEVICES leaves, or this worker's own."""

    device_id: int | None = None

    def __post_init__(self) -> None:
        if operator.index(self.device_id or 0) < 0:
            raise ValueError(f"A GPU's number must not be negative, but is {self.device_id}.")

    def __str__(self) -> str:
        return "gpu" if self.device_id is None else f"gpu:{self.device_id}"

    __repr__ = CustomPlace.__repr__


Place: TypeAlias = CPUPlace | CUDAPlace | CustomPlace


def device_at(place: Place | str | None) -> Device:
    """None is the current one. Raises if the device cannot be used."""
    if place is None:
        return current_device()
    if not isinstance(place, Place | str):
        raise TypeError(f"Expected a place, such as dpt.CPUPlace(), not {type(place).__name__}.")
    return open_device(str(place))


def place_of(place: Place | str | None) -> Place:
    kind, _, number = device_at(place).name.partition(":")
    if kind == "cpu":
        return CPUPlace()
    return CUDAPlace(int(number)) if kind == "gpu" else CustomPlace(kind, int(number or 0))


def set_device(device: Place | str) -> Place:
    """Run all ops and steps on "cpu", on this worker's "gpu", or on a given one, as "gpu:1".

    Tensors follow: each is copied over when an op first needs it there.
    """
    return place_of(make_default(device_at(device)).name)


def get_device() -> str:
    """The name of the device that ops run on, such as "cpu" or "gpu:0"."""
    return current_device().name


def is_compiled_with_cuda() -> bool:
    """Whether there is a GPU to run on: CuPy is installed, and sees one."""
    try:
        return gpus.count() > 0
    except gpus.GpuError:
        return False
