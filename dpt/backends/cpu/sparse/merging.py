"""Prepared calls of merging.c."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int64, c_void_p
from typing import Any

import numpy as np

from dpt.backends.base import Task
from dpt.backends.cpu.kernels import KernelFile, NativeCall, integers, make
from dpt.backends.cpu.loops.calls import Rows, loop_call
from dpt.backends.cpu.loops.codegen import LoopSource
from dpt.compiler.rows import Merging
from dpt.tensor.device import HOST

KERNELS = KernelFile("sparse/merging.c")
_MOST_ROWS, _MOST_BYTES, _MOST_LANES = 128, 64 * 1024, 16
_MOST_TOKENS = 2**32 - 1


class _Lane(ctypes.Structure):
    _fields_ = (
        *[(name, c_void_p) for name in ("loop", "argument")],
        ("rows", POINTER(c_int64)),
        *[(name, c_void_p) for name in ("ids", "gradients")],
    )


class _Merge(ctypes.Structure):
    _fields_ = (
        *integers("rank", "size", "is_double", "row_bytes", "table_rows", "samples", "tokens"),
        *[(name, c_void_p) for name in ("ids", "lengths", "gradients", "spare")],
        *integers("most_rows", "lane_count"),
        ("lanes", POINTER(_Lane)),
    )


class MergingUpdate:
    """A loop over rows that merges its own gradient. Each call may bring other tokens."""

    def __init__(self, source: LoopSource, task: Task) -> None:
        """The task's tokens may be missing, but its other inputs stay where they are."""
        self._merging: Merging = task.attrs["merging"]
        ids = len(task.inputs) - 1
        self._positions = [self._merging.position, ids, *[ids - 1] * self._merging.is_bag]
        pairs = zip(task.attrs["tables"], task.outputs, strict=True)
        self._copies = [(task.inputs[i], x) for i, x in pairs if not _is_same(task.inputs[i], x)]
        rows, width = task.outputs[0].shape
        dtype = task.operation.inputs[self._merging.position].dtype
        row_bytes = width * dtype.itemsize
        most_rows = max(1, min(_MOST_ROWS, rows, _MOST_BYTES // row_bytes))
        lanes = [
            self._lane(source, task, HOST.empty((most_rows, width), dtype))
            for _ in range(min(_MOST_LANES, os.cpu_count() or 1))
        ]
        merge = _Merge(*task.attrs.get("share", (0, 1)), dtype.itemsize == 8, row_bytes, rows)
        merge.most_rows, merge.lane_count = most_rows, len(lanes)
        merge.lanes = (_Lane * len(lanes))(*lanes)
        merge.holding = lanes
        self._call = NativeCall(KERNELS.address("dpt_merge_and_update"), merge)
        self._spare = np.empty(0, np.uint64)

    def _lane(self, source: LoopSource, task: Task, gradients: np.ndarray) -> _Lane:
        ids = np.zeros(len(gradients), np.int64)
        operands = list(task.inputs[: -1 - self._merging.is_bag])
        updated = [Rows(table, ids) for table in task.outputs]
        operands[self._merging.position] = gradients
        for position, rows in zip(task.attrs["tables"], updated, strict=True):
            operands[position] = rows
        call = loop_call(source, operands, updated, flushes_denormals=task.writes_state)
        assert isinstance(call, NativeCall)
        addresses = call.function, ctypes.addressof(call.argument)
        lane = _Lane(*addresses, call.argument.shape, ids.ctypes.data, gradients.ctypes.data)
        lane.holding = call, ids, gradients
        return lane

    def call_for(self, inputs: Sequence[Any]) -> NativeCall | Callable[[], None]:
        """For tokens that stay where they are too."""
        tokens = self._tokens(inputs)
        if self._copies or not all(x.flags.c_contiguous for x in tokens):
            return lambda: self(inputs)
        self._point_at(*tokens)
        self._call.argument.spare_array = self._spare
        return self._call

    def __call__(self, arrays: Sequence[Any]) -> None:
        for old, new in self._copies:
            new[...] = old
        tokens = list(map(np.ascontiguousarray, self._tokens(arrays)))
        self._point_at(*tokens)
        make(self._call)

    def _tokens(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        return [arrays[position] for position in self._positions]

    def _point_at(self, gradients: np.ndarray, ids: np.ndarray, *lengths: np.ndarray) -> None:
        merge, tokens = self._call.argument, ids.size
        merge.samples, merge.tokens = len(lengths[0]) if lengths else tokens, tokens
        if max(merge.samples, tokens) > _MOST_TOKENS:
            raise ValueError(f"A sparse update takes at most {_MOST_TOKENS:,} tokens at a time.")
        if len(self._spare) <= 2 * tokens:
            self._spare = np.empty(3 * tokens + 1, np.uint64)
            merge.spare = self._spare.ctypes.data
        merge.gradients, merge.ids = gradients.ctypes.data, ids.ctypes.data
        merge.lengths = lengths[0].ctypes.data if lengths else None


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.ctypes.data == second.ctypes.data
