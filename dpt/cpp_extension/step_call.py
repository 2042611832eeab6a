"""Prepares a compiled custom op so that a step runs it from C. See step_call.c."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_int64, c_void_p
from pathlib import Path

import numpy as np

from dpt.backends.build import build
from dpt.backends.cpu.kernels import NativeCall, address_of
from dpt.backends.cpu.loops.calls import loop_call
from dpt.backends.cpu.loops.codegen import COPYING
from dpt.backends.cpu.lowering import NATIVE
from dpt.cpp_extension import abi
from dpt.ops.checks import BLANK_NOTE


class _StepCall(ctypes.Structure):
    _fields_ = (
        ("copy_count", c_int64),
        ("output_count", c_int64),
        ("copies", POINTER(c_void_p)),
        ("outputs", POINTER(c_void_p)),
        ("invoke", c_void_p),
        ("call", POINTER(abi.Invocation)),
        ("note", c_void_p),
        ("failures", c_void_p),
        ("is_double", c_int64),
    )


@functools.cache
def _function() -> int:
    source = Path(__file__).with_suffix(".c").read_text()
    return address_of(build(source, ["-O2"]).dpt_step_call)


def zeroing(*outputs: np.ndarray) -> NativeCall:
    spans = [word for y in outputs for word in (y.ctypes.data, y.nbytes)]
    step = _StepCall(output_count=len(outputs), outputs=abi.c_array(c_void_p, spans))
    return NativeCall(_function(), step)


def step_call(
    invoke: int,
    call: abi.Invocation,
    copies: Sequence[tuple[np.ndarray, np.ndarray]],
    note: np.ndarray,
    outputs: Sequence[np.ndarray],
) -> NativeCall:
    """`copies` pairs each strided input with the dense array that `call` reads in its place."""
    loops = [loop_call(COPYING, [source], [dense]) for source, dense in copies]
    native = [loop for loop in loops if isinstance(loop, NativeCall)]  # the rest are empty
    words = [word for loop in native for word in (loop.function, ctypes.addressof(loop.argument))]
    call.error, call.error_size = note.ctypes.data, note.size
    function, step = zeroing(*outputs)
    step.copy_count, step.copies, step.kept = (
        len(native),
        abi.c_array(c_void_p, words),
        (copies, native),
    )
    step.invoke, step.call, step.note = invoke, ctypes.pointer(call), note.ctypes.data
    step.failures, step.is_double = outputs[-1].ctypes.data, outputs[-1].itemsize == 8
    return NativeCall(function, step)


NATIVE[BLANK_NOTE] = zeroing
