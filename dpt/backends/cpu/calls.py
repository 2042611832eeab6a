"""Prepared calls: the arguments of driver.c, filled in once from NumPy views of planned memory."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from dpt.backends.cpu.codegen import LoopSource
from dpt.backends.cpu.kernels import address_of, driver, kernel_address
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.dims import broadcast_shapes


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names]


class _Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_integers("itemsize", "is_scalar", "is_float", "addends", "addend_stride"),
        ("strides", c_int64 * MOST_AXES),
    )


class _Loop(ctypes.Structure):
    _fields_ = (
        ("body", c_void_p),
        ("fold", c_void_p),
        *_integers("identity", "reduced_count", "flushes_denormals", "axes"),
        ("shape", c_int64 * MOST_AXES),
        *_integers("inputs", "outputs"),
        ("operands", POINTER(_Operand)),
    )


class NativeCall(NamedTuple):
    """The arrays that `argument` points into must be kept alive by whoever made it."""

    function: int
    argument: ctypes.Structure


class Summed(NamedTuple):
    """The sum of `count` dense arrays that lie `stride` bytes apart. Only a loop can read it."""

    first: np.ndarray
    count: int  # type: ignore[assignment]
    stride: int


SUMMABLE = (np.dtype("float32"), np.dtype("float64"), np.dtype("int64"))


def _driver() -> ctypes.CDLL:
    library = driver()
    assert library is not None, "native calls are made only where there is a compiler"
    return library


def loop_call(
    source: LoopSource,
    inputs: Sequence[np.ndarray | Summed],
    outputs: Sequence[np.ndarray],
    identity: object = 0,
    flushes_denormals: bool = False,
) -> NativeCall | Callable[[], None]:
    """A loop over the shape to which all operands broadcast. Outputs must be dense."""
    operands = [x if isinstance(x, Summed) else Summed(x, 1, 0) for x in (*inputs, *outputs)]
    arrays = [operand.first for operand in operands]
    domain = broadcast_shapes(*{array.shape for array in arrays})
    written_whole = outputs[:-1] if source.fold else outputs
    if any(array.shape != domain for array in written_whole):
        raise ValueError(f"A loop's operands do not fit: {[array.shape for array in arrays]}")
    if 0 in domain:  # only a reduction can have anything to write
        return functools.partial(outputs[-1].fill, identity)
    shape, strides = _fewest_axes(domain, [_strides(array, len(domain)) for array in arrays])
    fields = [
        _Operand(a.ctypes.data, a.itemsize, not a.ndim, a.dtype.kind == "f", count, apart, steps)
        for (a, count, apart), steps in zip(operands, strides, strict=True)
    ]
    loop = _Loop(
        kernel_address(source.body),
        kernel_address(source.fold),
        int.from_bytes(np.array(identity, outputs[-1].dtype).tobytes(), "little"),
        outputs[-1].size,
        flushes_denormals,
        len(shape),
        shape,
        len(inputs),
        len(outputs),
        (_Operand * len(fields))(*fields),
    )
    return NativeCall(address_of(_driver().dpt_loop), loop)


def _strides(array: np.ndarray, axes: int) -> list[int]:
    """As broadcast to so many axes."""
    own = [
        stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)
    ]
    return [0] * (axes - array.ndim) + own


def _fewest_axes(
    domain: Sequence[Any], strides: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """Merge neighbouring axes that every operand steps through as one. At least two remain."""
    axes: list[tuple[int, Sequence[int]]] = []
    for size, steps in zip(domain, zip(*strides, strict=True), strict=True):
        if axes and all(a == size * b for a, b in zip(axes[-1][1], steps, strict=True)):
            axes[-1] = (axes[-1][0] * size, steps) if size > 1 else axes[-1]
        elif size > 1:
            axes.append((size, steps))
    axes = [(1, [0] * len(strides))] * (2 - len(axes)) + axes
    return tuple(size for size, _ in axes), list(zip(*(steps for _, steps in axes), strict=True))


def chain(calls: Sequence[NativeCall]) -> Callable[[], object]:
    """One Python call that makes all of these. The caller keeps them alive."""
    words = [word for call in calls for word in (call.function, ctypes.addressof(call.argument))]
    return functools.partial(_driver().dpt_run, (c_void_p * (len(words) + 1))(*words))
