"""Prepared calls of attention.c and row_norms.c."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p

import numpy as np

from dpt.backends.base import Call
from dpt.backends.cpu.kernels import CONTRACTING, KernelFile, NativeCall, integers, make
from dpt.backends.strides import broadcast_strides
from dpt.compiler.expand import expand
from dpt.compiler.slices import slice_last
from dpt.ir.op import Op
from dpt.ir.program import Program
from dpt.ops.attention import ATTENTION, ATTENTION_GRADIENT
from dpt.ops.dropped_attention import DROPPED_ATTENTION, DROPPED_ATTENTION_GRADIENT
from dpt.ops.ragged_attention import RAGGED_ATTENTION, RAGGED_ATTENTION_GRADIENT
from dpt.ops.row_norms import ROW_NORM, ROW_NORM_GRADIENT
from dpt.ops.summation import LONGEST_PLAIN_SUM

_ATTENDING = KernelFile("composites/attention.c", (CONTRACTING,))
_NORMALIZING = KernelFile("composites/row_norms.c", (CONTRACTING,))
_RUNS, _SHORTEST_RUN = 32, 32
_SIZES = ("samples", "heads", "queries", "keys", "width", "value_width", "is_causal")
_OPERANDS = ("q", "k", "v", "bias", "factors", "out", "q_gradient", "k_gradient", "v_gradient")
_ARRAYS = ("x", "weight", "bias", "g", "out", "weight_gradient", "bias_gradient")


class _Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("strides", c_int64 * 4))


class _Dropout(ctypes.Structure):
    _fields_ = (
        ("starts", c_void_p),
        ("strides", c_int64 * 3),
        *[(name, c_void_p) for name in ("key", "limit", "scale", "columns")],
        ("column_stride", c_int64),
    )


class _Samples(ctypes.Structure):
    _fields_ = (
        ("lengths", c_void_p),
        ("stride", c_int64),
        ("starts", ctypes.POINTER(c_int64)),
    )


class _Attention(ctypes.Structure):
    _fields_ = (
        *integers(*_SIZES),
        *[(name, _Heads) for name in _OPERANDS],
        ("dropout", _Dropout),
        *[(name, _Samples) for name in ("of_queries", "of_keys")],
        ("spare", ctypes.POINTER(ctypes.c_byte)),
    )


class _RowNorm(ctypes.Structure):
    _fields_ = (
        *integers("rows", "width", "is_centered", "run"),
        ("epsilon", ctypes.c_double),
        *[(name, c_void_p) for name in _ARRAYS],
        ("sums", ctypes.POINTER(ctypes.c_byte)),
    )


def _untouched(nbytes: int) -> ctypes.Array[ctypes.c_byte]:
    """Memory that a structure keeps alive. Unlike that of ctypes, it is not cleared."""
    return (ctypes.c_byte * nbytes).from_buffer(np.empty(nbytes, np.uint8).data)


def _attention_call(*arrays: np.ndarray, causal: bool) -> NativeCall | None:
    """`arrays` are the first of _OPERANDS."""
    if not all(x.size for x in arrays):
        return None
    (samples, queries, heads, width), (_, keys, _, value_width) = arrays[0].shape, arrays[2].shape
    by_head = [x if i in (3, 4) else x.swapaxes(1, 2) for i, x in enumerate(arrays)]
    operands = [
        _Heads(x.ctypes.data, tuple(step // x.itemsize for step in broadcast_strides(x, 4)))
        for x in by_head
    ]
    return _call_of(
        _Attention(samples, heads, queries, keys, width, value_width, causal, *operands)
    )


def _call_of(job: _Attention) -> NativeCall:
    needed = _ATTENDING.library().dpt_attention_bytes
    needed.restype = c_int64
    job.spare = _untouched(needed(ctypes.byref(job)))
    return NativeCall(_ATTENDING.address("dpt_attention"), job)


def _attention_gradient_call(g: np.ndarray, *others: np.ndarray, causal: bool) -> NativeCall | None:
    return _attention_call(*others[:5], g, *others[5:], causal=causal)


def _dropping(plain: Callable[..., NativeCall | None], at: int) -> Callable[..., NativeCall | None]:
    """The op has four inputs from `at` on, where `plain` has its factors."""

    def prepare(*arrays: np.ndarray, causal: bool) -> NativeCall | None:
        starts, key, limit, scale = arrays[at : at + 4]
        unread = scale.reshape(1, 1, 1, 1)
        if call := plain(*arrays[:at], unread, *arrays[at + 4 :], causal=causal):
            strides = tuple(step // starts.itemsize for step in starts.strides[:3])
            numbers = (x.ctypes.data for x in (key, limit, scale))
            call.argument.dropout = _Dropout(starts.ctypes.data, strides, *numbers)
        return call

    return prepare


def _ragged_call(*arrays: np.ndarray, causal: bool) -> NativeCall | None:
    return _ragged_job(arrays[:-1], arrays[-1:], causal)


def _ragged_gradient_call(g: np.ndarray, *others: np.ndarray, causal: bool) -> NativeCall | None:
    return _ragged_job(others[:-3], (g, *others[-3:]), causal)


def _ragged_job(
    inputs: Sequence[np.ndarray], last_operands: Sequence[np.ndarray], causal: bool
) -> NativeCall | None:
    q, k, v, bias, query_lengths, key_lengths, *dropout = inputs
    if not (q.size and v.size):
        return None
    by_head = [_ragged_heads(x) for x in (q, k, v, *last_operands)]
    by_key = _Heads(bias.ctypes.data, (0, 0, 0, _step(bias, 0)))
    sizes = len(query_lengths), q.shape[1], len(q), len(k), q.shape[2], v.shape[2], causal
    job = _Attention(*sizes, *by_head[:3], by_key, _Heads(), *by_head[3:])
    job.of_queries, job.of_keys = (
        _Samples(x.ctypes.data, _step(x, 0), (c_int64 * (len(x) + 1))())
        for x in (query_lengths, key_lengths)
    )
    if dropout:
        starts, columns, *numbers = dropout
        strides = 0, _step(starts, 1), _step(starts, 0)
        addresses = (x.ctypes.data for x in (*numbers, columns))
        job.dropout = _Dropout(starts.ctypes.data, strides, *addresses, _step(columns, 0))
    return _call_of(job)


def _ragged_heads(x: np.ndarray) -> _Heads:
    return _Heads(x.ctypes.data, (0, _step(x, 1), _step(x, 0), _step(x, 2)))


def _step(x: np.ndarray, axis: int) -> int:
    return x.strides[axis] // x.itemsize


def _row_norm_call(
    function: str, names: str, *arrays: np.ndarray, epsilon: float, centered: bool
) -> Call:
    if not all(x.flags.c_contiguous for x in arrays):  # which only an input can fail to be

        def on_copies() -> None:
            dense = list(map(np.ascontiguousarray, arrays))
            make(_row_norm_call(function, names, *dense, epsilon=epsilon, centered=centered))

        return on_copies
    *rows, width = arrays[0].shape
    addresses = {name: x.ctypes.data for name, x in zip(names.split(), arrays, strict=True)}
    run = min(max(math.prod(rows) // _RUNS, _SHORTEST_RUN), LONGEST_PLAIN_SUM)
    job = _RowNorm(math.prod(rows), width, centered, run, epsilon, **addresses)
    if job.g:
        job.sums = _untouched(math.ceil(job.rows / run) * 2 * width * arrays[0].itemsize)
    return NativeCall(_NORMALIZING.address(function), job)


_ATTENTIONS: dict[Op, Callable[..., Call | None]] = {
    ATTENTION: _attention_call,
    ATTENTION_GRADIENT: _attention_gradient_call,
    DROPPED_ATTENTION: _dropping(_attention_call, 4),
    DROPPED_ATTENTION_GRADIENT: _dropping(_attention_gradient_call, 5),
    RAGGED_ATTENTION: _ragged_call,
    RAGGED_ATTENTION_GRADIENT: _ragged_gradient_call,
}
NATIVE: dict[Op, Callable[..., Call | None]] = {
    **_ATTENTIONS,
    ROW_NORM: functools.partial(_row_norm_call, "dpt_row_norm", "x weight bias out"),
    ROW_NORM_GRADIENT: functools.partial(
        _row_norm_call, "dpt_row_norm_gradient", "g x weight out weight_gradient bias_gradient"
    ),
}
FILES = {**dict.fromkeys(_ATTENTIONS, _ATTENDING), ROW_NORM: _NORMALIZING}


def for_kernels(program: Program) -> Program:
    """With the composites that have a kernel here ready for it, and the others written out."""
    program = expand(program, lambda x: x.op in NATIVE and x.inputs[0].dtype == np.float32)
    return slice_last(program, _ATTENTIONS)
