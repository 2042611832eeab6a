"""Gives a layer's state another type, in the tensors that optimizers and steps already hold."""

from collections.abc import Iterable

from numpy.typing import DTypeLike

from dpt.ir.kinds import is_float
from dpt.ops.casting import coerce
from dpt.ops.row_gradients import mapped
from dpt.places import Place, device_at
from dpt.runtime.tracing.tracer import TraceError
from dpt.tensor import dtypes
from dpt.tensor.device import HOST
from dpt.tensor.mode import current_device, mode
from dpt.tensor.scope import Scoped
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor


def cast_state(tensors: Iterable[Tensor], dtype: DTypeLike) -> None:
    """Those that hold floats get a new storage, which makes the steps that use them retrace."""
    if dtype is None or not is_float(wanted := dtypes.as_dtype(dtype)):
        raise TypeError(f"A layer can be cast only to a float type, such as float32, not {dtype}.")
    changing = [x for x in dict.fromkeys(tensors) if is_float(x.dtype) and x.dtype != wanted]
    if changing and mode.recorder and mode.recorder.is_step:
        raise TraceError("A layer cannot change its dtype inside a step. Cast it between steps.")
    if any(isinstance(x._data, Scoped) for x in changing):
        raise TypeError(
            "The parameters of a static program keep their dtype. Call dpt.set_default_dtype "
            "before building the layer."
        )
    with mode.using(recorder=None, grad_enabled=False, is_lazy=True):
        for x in changing:
            x._data = Storage(coerce(x, wanted)._elements())
            if x._grad is not None:
                x._grad = mapped(lambda rows: coerce(rows, wanted), x._grad)


def require_device(place: Place | str | None) -> None:
    """Ops run on the process's device, so to accept another would hide that it stays idle."""
    if not isinstance(place, Place | str | None) or str(place).startswith(("float", "bfloat")):
        raise TypeError(f"Layer.to takes a device first, not {place!r}. For a type, pass dtype=.")
    if (device := device_at(place)) not in (HOST, current_device()):
        raise ValueError(
            f"All layers run on the process's device, which is {current_device().name!r}. Call "
            f"dpt.set_device({device.name!r}), or start the script with dpt-launch --device."
        )
