"""How eager code runs an op: on its array kernel, or if it is large, on the processor's own."""

import contextlib
import contextvars
import functools
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ir.op import Op
from dpt.tensor.device import HOST, Array, Device
from dpt.tensor.pending import Pending, finished

_SMALL = 2**11
"""No op on fewer elements is worth a closer look."""

_is_reference = contextvars.ContextVar("is_reference", default=False)


def run(
    device: Device,
    op: Op,
    operands: Sequence[Array | Pending],
    attrs: dict[str, Any],
    kinds: Sequence[Any],
    size: int = 0,
) -> list[Array | Pending]:
    """The results, whose Types are `kinds`. For some rows of an op, `size` is that of the whole.

    The choice of a kernel follows from types and strides alone, so an op always rounds alike.
    """
    dtypes = [kind.dtype for kind in kinds]
    if device is not HOST:
        return device.evaluate(op, operands, attrs, dtypes)
    if op.elementwise:
        size = size or math.prod(kinds[0].shape)
    else:
        for x in operands:
            if x.size > size:
                size = x.size
    if size >= _SMALL and not _is_reference.get():
        results = _tuned()(op, operands, attrs, kinds, size)
        if results is not None:
            return results
    if not size or size >= _SMALL:
        operands = list(map(finished, operands))
    return op.evaluate_all(np, operands, attrs, dtypes)


@contextlib.contextmanager
def array_kernels_only() -> Iterator[None]:
    """A block whose eager ops all run on NumPy, as the reference for the tuned kernels."""
    token = _is_reference.set(True)
    try:
        yield
    finally:
        _is_reference.reset(token)


@functools.cache
def _tuned() -> Callable[..., list[Array | Pending] | None]:
    return pkgutil.resolve_name("dpt.backends.cpu.eager.choice:run_tuned")
