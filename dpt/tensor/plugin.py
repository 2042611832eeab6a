"""All that another package must know to add a device."""

import abc
import contextlib
from typing import Any

import numpy as np

_UNGUARDED = contextlib.nullcontext()


class Device(abc.ABC):
    """A place where arrays live and ops run.

    A subclass needs `xp`, `upload` and `download`. It is called with the number after the colon in
    `set_device("name:1")`, or with None, and raises if that device cannot be used.
    """

    name: str
    """As `get_device` returns it, such as "gpu:0"."""
    xp: Any
    """A module with NumPy's functions, whose arrays have NumPy's methods, views and dtypes."""
    backend = "dpt.backends.base:Backend"
    """What runs compiled steps. The default calls each op's array kernel on planned memory."""

    @abc.abstractmethod
    def upload(self, array: np.ndarray) -> Any:
        """The same elements on this device. Neither array will be changed."""

    @abc.abstractmethod
    def download(self, array: Any) -> np.ndarray:
        """The same elements in host memory, once all work that writes them has ended."""

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all work on the device: the place to make it current and explain its errors."""
        return _UNGUARDED
