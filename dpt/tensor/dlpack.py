"""Tensors to and from other libraries' arrays, on the device where they are."""

from typing import Any

from dpt.tensor import dtypes
from dpt.tensor.device import HOST, open_device
from dpt.tensor.tensor import Tensor, method

_CUDA = 2


def from_dlpack(array: Any) -> Tensor:
    """A tensor with a copy of an array of NumPy, CuPy, JAX, PyTorch or the like."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"from_dlpack takes an array, not {type(array).__name__}.")
    kind, index = array.__dlpack_device__()
    device = open_device(f"gpu:{index}") if kind == _CUDA else HOST
    with device.working():
        shared = device.xp.from_dlpack(array)
        return Tensor(shared.astype(dtypes.as_dtype(shared.dtype), order="C"))


@method()
def __dlpack__(x: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    """The receiver gets a copy, since it might write to it."""
    if copy is False:
        raise BufferError("A tensor's elements cannot be shared; they can only be copied.")
    return x._array().copy().__dlpack__(**options)


@method()
def __dlpack_device__(x: Tensor) -> tuple[int, int]:
    return x._array().__dlpack_device__()
