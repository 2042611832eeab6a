"""Prepared calls: the arguments of driver.c, filled in once from NumPy views of planned memory."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from dpt.backends.base import Summed
from dpt.backends.cpu.kernels import DRIVER, Aim, NativeCall, integers, kernel_address, start_of
from dpt.backends.cpu.loops.codegen import LoopSource
from dpt.backends.strides import Axis, axes_of, merged
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.dims import broadcast_shapes, is_bound
from dpt.ir.op import DType, Typed

_LENGTH = -1
"""Stands for the size of a loop's first axis. Merged with others, it gives a negative multiple."""


class _Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *integers("itemsize", "is_scalar", "is_float", "addends", "addend_stride", "table_rows"),
        ("strides", c_int64 * MOST_AXES),
        ("fold", c_void_p),
        *integers("identity"),
    )


class _Loop(ctypes.Structure):
    _fields_ = (
        ("body", c_void_p),
        *integers("accumulates", "flushes_denormals", "axes"),
        ("shape", c_int64 * MOST_AXES),
        *integers("inputs", "count", "first_reduction"),
        ("operands", POINTER(_Operand)),
        ("ids", c_void_p),
    )


class _Sequence(ctypes.Structure):
    _fields_ = (*integers("count"), ("loops", POINTER(c_void_p)))


class Rows(NamedTuple):
    """The rows of a dense table that distinct int64 ids name. Only a loop can use them."""

    table: np.ndarray
    ids: np.ndarray


SUMMABLE = (np.dtype("float32"), np.dtype("float64"), np.dtype("int64"))


class _Layout(NamedTuple):
    """An operand's layout: all that matters of it, but for its address and the loop's length."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    addends: int = 1
    addend_stride: int = 0
    table_rows: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)


def loop_call(
    source: LoopSource,
    inputs: Sequence[np.ndarray | Summed | Rows],
    outputs: Sequence[np.ndarray | Rows],
    flushes_denormals: bool = False,
) -> NativeCall | Callable[[], None]:
    """A loop over the shape to which all operands broadcast. Outputs must be dense."""
    arrays, details = zip(*map(_unpacked, [*inputs, *outputs]), strict=True)
    rank, length = max([(x.ndim, *(x.shape[:1] or [1])) for x in arrays])
    # A ragged loop is prepared at every run, so all of its lengths share one template.
    layouts = []
    for x, more in zip(arrays, details, strict=True):
        runs_along = length > 1 and x.ndim == rank and len(x) == length
        shape = (_LENGTH, *x.shape[1:]) if runs_along else x.shape
        layouts.append((shape, x.strides, x.dtype, *more))
    template = _template(source, tuple(layouts), len(inputs), flushes_denormals)
    if template is None:
        return functools.partial(_fill_identities, source, arrays)
    loop, operands = template
    loop, operands = _Loop.from_buffer_copy(loop), type(operands).from_buffer_copy(operands)
    for operand, array in zip(operands, arrays, strict=True):
        operand.data = start_of(array)
    for axis in (0, 1):
        if loop.shape[axis] < 0:
            loop.per_row = axis, -loop.shape[axis]
            loop.shape[axis] *= -length
    loop.operands = operands
    if isinstance(outputs[0], Rows):
        loop.ids = outputs[0].ids.ctypes.data
    return NativeCall(DRIVER.address("dpt_loop"), loop)


def aim_of(call: NativeCall, varying: dict[int, np.ndarray]) -> Aim | None:
    """For a loop whose first axis runs over the tokens. None unless that is so in memory too."""
    loop = call.argument
    is_in_order = all(x.strides[0] == max(map(abs, x.strides)) for x in varying.values())
    if not (is_in_order and hasattr(loop, "per_row")):
        return None
    (axis, per_row), shape = loop.per_row, loop.shape
    operands = [(i, loop.operands[i]) for i in varying]

    def aim(arrays: Sequence[np.ndarray], tokens: int) -> None:
        shape[axis] = per_row * tokens
        for i, operand in operands:
            operand.data = arrays[i].ctypes.data

    return aim


def runs_over_tokens(operands: Sequence[Typed]) -> bool:
    """Whether the only size that varies is that of the loop's first axis."""
    rank = max(len(x.shape) for x in operands)
    return all(is_bound(x.shape[len(x.shape) == rank :]) for x in operands)


def _fill_identities(source: LoopSource, operands: Sequence[np.ndarray]) -> None:
    """All that an empty loop has to write."""
    for fold, results in zip(source.folds[::-1], operands[::-1], strict=False):
        results.fill(fold.identity)


def _unpacked(operand: np.ndarray | Summed | Rows) -> tuple[np.ndarray, tuple[int, ...]]:
    """An array with the operand's start, shape and type, and the rest of its _Layout."""
    if isinstance(operand, np.ndarray):
        return operand, ()
    if isinstance(operand, Rows):
        return operand.table[: len(operand.ids)], (1, 0, len(operand.table))
    return operand.first, operand[1:]


@functools.lru_cache(maxsize=256)
def _template(
    source: LoopSource,
    operands: tuple[tuple[Any, ...], ...],
    inputs: int,
    flushes_denormals: bool,
) -> tuple[_Loop, ctypes.Array[_Operand]] | None:
    """The loop with no addresses, or None if it is empty."""
    layouts = list(itertools.starmap(_Layout, operands))
    domain = broadcast_shapes(*{x.shape for x in layouts})
    first_reduction = len(layouts) - len(source.folds)
    if any(x.shape != domain for x in layouts[inputs:first_reduction]):
        raise ValueError(f"A loop's operands do not fit: {[x.shape for x in layouts]}")
    if 0 in domain:
        return None
    axes = axes_of(domain, layouts)
    if not layouts[inputs].table_rows:
        axes = merged(axes)
        axes = [Axis(1, [0] * len(layouts))] * (2 - len(axes)) + axes  # the driver needs two
    shape, strides = tuple(axis.size for axis in axes), zip(*(x.strides for x in axes), strict=True)
    fields = list(map(_operand, layouts, strides))
    for k, fold in enumerate(source.folds, first_reduction):
        identity = np.array(fold.identity, layouts[k].dtype).tobytes()
        fields[k].fold = kernel_address(fold.source)
        fields[k].identity = int.from_bytes(identity, "little")
    loop = _Loop(
        body=kernel_address(source.body),
        accumulates=source.accumulates,
        flushes_denormals=flushes_denormals,
        axes=len(shape),
        shape=shape,
        inputs=inputs,
        count=len(layouts),
        first_reduction=first_reduction,
    )
    return loop, (_Operand * len(fields))(*fields)


def _operand(x: _Layout, strides: tuple[int, ...]) -> _Operand:
    kind = x.dtype.itemsize, not x.shape, x.dtype.kind == "f"
    strides = x.strides if x.table_rows else strides
    return _Operand(None, *kind, x.addends, x.addend_stride, x.table_rows, strides)


def in_sequences(calls: Sequence[Any]) -> list[Any]:
    """With one call for each run of loops, which the driver may take band by band."""
    joined: list[Any] = []
    for are_loops, group in itertools.groupby(calls, _is_loop):
        run = list(group)
        if are_loops and len(run) > 1:
            loops = (c_void_p * len(run))(*[ctypes.addressof(x.argument) for x in run])
            sequence = _Sequence(len(run), loops)
            sequence.kept_alive, run = run, [NativeCall(DRIVER.address("dpt_loops"), sequence)]
        joined += run
    return joined


def _is_loop(call: object) -> bool:
    return isinstance(call, NativeCall) and type(call.argument) is _Loop


def call_list(calls: Sequence[NativeCall]) -> ctypes.Array[c_void_p]:
    words = [word for call in calls for word in (call.function, ctypes.addressof(call.argument))]
    return (c_void_p * (len(words) + 1))(*words)


def in_memory_order(inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Sequence[Any]]:
    """The operands of a loop that only reduces, with its axes in the order of transposed inputs.

    The axes that are kept must stay in their order, since the driver takes its results as dense.
    """
    if not all(isinstance(x, np.ndarray) for x in inputs):
        return inputs, results
    rank, size = results[0].ndim, max(x.size for x in inputs)
    long_axes = [[a for a in range(x.ndim) if x.shape[a] > 1] for x in inputs]
    orders = {
        tuple(sorted(axes, key=lambda a: -abs(x.strides[a])))
        for x, axes in zip(inputs, long_axes, strict=True)
        if (x.ndim, x.size) == (rank, size) and all(x.strides[a] for a in axes)
    }
    if len(orders) != 1:
        return inputs, results
    (order,) = orders
    kept = [a for a in order if results[0].shape[a] > 1]
    if kept != sorted(kept):
        return inputs, results
    following = iter(order)
    axes = [next(following) if a in order else a for a in range(rank)]
    return [
        [x[(None,) * (rank - x.ndim)].transpose(axes) if x.ndim else x for x in operands]
        for operands in (inputs, results)
    ]
