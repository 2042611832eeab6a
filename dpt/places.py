"""Where tensors live and steps run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CPUPlace:
    def __repr__(self) -> str:
        return "Place(cpu)"


def set_device(device: str) -> CPUPlace:
    if device != "cpu":
        raise ValueError(f"There is no device {device!r}; this version of dpt runs on 'cpu'.")
    return CPUPlace()


def get_device() -> str:
    return "cpu"
