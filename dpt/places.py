"""Where tensors live and steps run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CPUPlace:
    def __repr__(self) -> str:
        return "Place(cpu)"


def place_of(device: CPUPlace | str | None) -> CPUPlace:
    if not isinstance(device, CPUPlace | str | None):
        raise TypeError(f"Expected a place, such as dpt.CPUPlace(), not {type(device).__name__}.")
    if isinstance(device, str) and device != "cpu":
        raise ValueError(f"There is no device {device!r}; this version of dpt runs on 'cpu'.")
    return CPUPlace()


def set_device(device: str) -> CPUPlace:
    return place_of(device)


def get_device() -> str:
    return "cpu"
