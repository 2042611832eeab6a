"""Prepared calls: the arguments of driver.c, filled in once from NumPy views of planned memory."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from dpt.backends.base import Summed
from dpt.backends.cpu.codegen import LoopSource
from dpt.backends.cpu.kernels import DRIVER, kernel_address
from dpt.backends.strides import Axis, axes_of, merged
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.dims import broadcast_shapes


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names]


class _Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_integers("itemsize", "is_scalar", "is_float", "addends", "addend_stride", "table_rows"),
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
        ("ids", c_void_p),
    )


class NativeCall(NamedTuple):
    """The arrays that `argument` points into must be kept alive by whoever made it."""

    function: int
    argument: ctypes.Structure


class Rows(NamedTuple):
    """The rows of a dense table that distinct int64 ids name. Only a loop can use them."""

    table: np.ndarray
    ids: np.ndarray


SUMMABLE = (np.dtype("float32"), np.dtype("float64"), np.dtype("int64"))


def loop_call(
    source: LoopSource,
    inputs: Sequence[np.ndarray | Summed | Rows],
    outputs: Sequence[np.ndarray | Rows],
    identity: object = 0,
    flushes_denormals: bool = False,
) -> NativeCall | Callable[[], None]:
    """A loop over the shape to which all operands broadcast. Outputs must be dense."""
    operands = [*inputs, *outputs]
    arrays = [_shape_of(operand) for operand in operands]
    domain = broadcast_shapes(*{array.shape for array in arrays})
    written_whole = arrays[len(inputs) : -1 if source.fold else None]
    if any(array.shape != domain for array in written_whole):
        raise ValueError(f"A loop's operands do not fit: {[array.shape for array in arrays]}")
    if 0 in domain:  # only a reduction can have anything to write
        return functools.partial(arrays[-1].fill, identity)
    axes = axes_of(domain, arrays)
    ids = outputs[0].ids if isinstance(outputs[0], Rows) else None
    if ids is None:
        axes = merged(axes)
        axes = [Axis(1, [0] * len(arrays))] * (2 - len(axes)) + axes  # the driver needs two
    shape, strides = tuple(axis.size for axis in axes), zip(*(x.strides for x in axes), strict=True)
    fields = list(map(_operand, operands, arrays, strides))
    loop = _Loop(
        kernel_address(source.body),
        kernel_address(source.fold),
        int.from_bytes(np.array(identity, arrays[-1].dtype).tobytes(), "little"),
        arrays[-1].size,
        flushes_denormals,
        len(shape),
        shape,
        len(inputs),
        len(outputs),
        (_Operand * len(fields))(*fields),
        None if ids is None else ids.ctypes.data,
    )
    return NativeCall(DRIVER.address("dpt_loop"), loop)


def _shape_of(operand: np.ndarray | Summed | Rows) -> np.ndarray:
    """An array with the operand's start, shape and type."""
    if isinstance(operand, Rows):
        return operand.table[: len(operand.ids)]
    return operand.first if isinstance(operand, Summed) else operand


def _operand(
    operand: np.ndarray | Summed | Rows, array: np.ndarray, strides: tuple[int, ...]
) -> _Operand:
    count, apart = operand[1:] if isinstance(operand, Summed) else (1, 0)
    table_rows = 0
    if isinstance(operand, Rows):
        table_rows, strides = len(operand.table), operand.table.strides
    kind = array.itemsize, not array.ndim, array.dtype.kind == "f"
    return _Operand(array.ctypes.data, *kind, count, apart, table_rows, strides)


def chain(calls: Sequence[NativeCall]) -> Callable[[], object]:
    """One Python call that makes all of these. The caller keeps them alive."""
    words = [word for call in calls for word in (call.function, ctypes.addressof(call.argument))]
    return functools.partial(DRIVER.library().dpt_run, (c_void_p * (len(words) + 1))(*words))


def make(call: NativeCall | Callable[[], object]) -> None:
    (chain([call]) if isinstance(call, NativeCall) else call)()
