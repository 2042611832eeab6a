"""Runs a scan in C: driver.c repeats the body's calls, and moves each step's rows in and out."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from ctypes import POINTER, c_int64, c_void_p

import numpy as np

from dpt.backends.base import Backend, Call, Task
from dpt.backends.cpu.kernels import DRIVER, NativeCall, integers
from dpt.backends.cpu.loops.calls import call_list
from dpt.backends.cpu.products.calls import packed_calls
from dpt.backends.scans import BoundScan
from dpt.ops.linalg import AFFINE, PRODUCTS
from dpt.ops.slicing import CONCAT


class _Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("row_stride", "step_stride"))


class _Move(ctypes.Structure):
    _fields_ = (
        ("source", _Rows),
        ("target", _Rows),
        *integers("rows", "bytes"),
        ("step", POINTER(c_int64)),
    )


class _Repeat(ctypes.Structure):
    _fields_ = (
        ("calls", POINTER(c_void_p)),
        *integers("first", "increment", "count"),
        ("step", POINTER(c_int64)),
    )


class _CpuScan(BoundScan):
    def prepare(self, task: Task) -> Call:
        if task.operation.op is CONCAT and all(x.flags.c_contiguous for x in task.inputs):
            return _concat_call(task.inputs, task.outputs[0], task.attrs["axis"])
        op, inputs = task.operation.op, task.inputs
        is_by_weights = op in (*PRODUCTS, AFFINE) and task.operation.inputs[1] in self.constants
        if is_by_weights and (calls := packed_calls(*inputs[:2], *task.outputs, *inputs[2:])):
            self.before.append(calls[0])
            return calls[1]
        return super().prepare(task)


def scan_call(backend: Backend, task: Task) -> Call:
    scan, step = _CpuScan(backend, task), c_int64()
    calls = [
        *(_move(sequence, buffer, step) for sequence, buffer in scan.loads),
        *scan.calls,
        *(_move(buffer, stack, step) for stack, buffer in scan.stores),
    ]
    if all(isinstance(call, NativeCall) for call in (*scan.before, *calls)):
        return _repeat([*scan.before, _repeat(calls, scan.steps, step)], holding=(scan, task))
    opening, repeated = backend.link(scan.before), backend.link(calls)

    def run(holding: object = (calls, task)) -> None:
        for call in opening:
            call()
        for step.value, call in itertools.product(scan.steps, repeated):
            call()

    return run


def _repeat(
    calls: Sequence[NativeCall],
    steps: range = range(1),
    step: c_int64 | None = None,
    holding: object = None,
) -> NativeCall:
    counter = ctypes.pointer(c_int64() if step is None else step)
    repeat = _Repeat(call_list(calls), steps.start, steps.step, len(steps), counter)
    repeat.holding = calls, holding  # it has only their addresses
    return NativeCall(DRIVER.address("dpt_repeat"), repeat)


def _move(source: np.ndarray, target: np.ndarray, step: c_int64) -> NativeCall:
    """Each is [rows, columns], or [rows, steps, columns], and has dense rows."""
    ends = [_Rows(x.ctypes.data, *x.strides[:-1]) for x in (source, target)]
    move = _Move(*ends, len(source), source.shape[-1] * source.itemsize, ctypes.pointer(step))
    return NativeCall(DRIVER.address("dpt_move"), move)


def _concat_call(parts: Sequence[np.ndarray], joined: np.ndarray, axis: int) -> NativeCall:
    def as_rows(x: np.ndarray) -> np.ndarray:
        return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))

    sources = list(map(as_rows, parts))
    starts = itertools.accumulate((x.shape[1] for x in sources), initial=0)
    pairs = zip(sources, starts, strict=False)
    return _repeat([_move(x, as_rows(joined)[:, start:], c_int64()) for x, start in pairs])
