"""The processor's backend: generated C, BLAS and kernels of its own, called from C in a chain."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from collectives.group import ProcessGroup, Tag, record_of
from collectives.shm.group import ShmGroup
from dpt.backends.base import Backend, Call, Frame, Resizable, Task
from dpt.backends.cpu.composites import calls as composites
from dpt.backends.cpu.convolution import calls as convolution
from dpt.backends.cpu.fast_paths.chain import FastPath, chain, unless_zero
from dpt.backends.cpu.fast_paths.shm import NativeShm
from dpt.backends.cpu.kernels import NativeCall, can_build, load_kernels, make
from dpt.backends.cpu.lines import calls as lines
from dpt.backends.cpu.lines.indices import index_directly
from dpt.backends.cpu.loops import division, joining
from dpt.backends.cpu.loops.calls import (
    SUMMABLE,
    Rows,
    aim_of,
    in_memory_order,
    in_sequences,
    loop_call,
    runs_over_tokens,
)
from dpt.backends.cpu.loops.codegen import COPYING, LoopSource, loop_source
from dpt.backends.cpu.loops.transposing import transposing_call
from dpt.backends.cpu.pool import Pool
from dpt.backends.cpu.products import calls as products
from dpt.backends.cpu.resampling import calls as resampling
from dpt.backends.cpu.scans import scan_call
from dpt.backends.cpu.sparse import bags
from dpt.backends.cpu.sparse.distinct import distinct_of, rank_call
from dpt.backends.cpu.sparse.merging import MergingUpdate
from dpt.backends.cpu.staging import in_stages, staged_kernel, staged_view
from dpt.backends.exchange import gathered_from
from dpt.compiler.fuse import MOST_AXES
from dpt.compiler.pipeline import Loops
from dpt.ir.body import flattened
from dpt.ir.dims import Symbol, substitute
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation, Program
from dpt.ir.structural import ALL_GATHER, FUSED
from dpt.ops.embedding import DISTINCT, RANK
from dpt.ops.indexing import TAKE
from dpt.ops.linalg import AFFINE, MATMUL, MIXED_MATMUL
from dpt.ops.scan import SCAN
from dpt.ops.sequences import BAG
from dpt.ops.slicing import UNSLICE, unslice_into
from dpt.tensor.device import Device

NATIVE: dict[Op, Callable[..., Call | None]] = {
    **bags.NATIVE,
    **convolution.NATIVE,
    **composites.NATIVE,
    **division.NATIVE,
    **joining.NATIVE,
    **lines.NATIVE,
    **products.NATIVE,
    **resampling.NATIVE,
    RANK: rank_call,
    # Ids are checked before they get here. Unless it may clip, NumPy takes into a spare buffer.
    TAKE: lambda table, ids, out: functools.partial(np.take, table, ids, 0, out, "clip"),
    UNSLICE: lambda x, out, size, **at: functools.partial(unslice_into, out, x, **at),
}
"""For an op, (*inputs, *outputs, **attrs) -> a faster call than its array kernel, or None."""
_FILES = products.FILES | composites.FILES | convolution.FILES | resampling.FILES
"""Those that are slow to build, by the ops that need them."""
_loops: weakref.WeakKeyDictionary[Program, LoopSource] = weakref.WeakKeyDictionary()
_pool = Pool()


class CpuBackend(Backend):
    loops = Loops(
        takes_halves=True,
        widens_halves=True,
        updates_rows=True,
        adds_products=True,
        adds_to_products=True,
        saves_passes=True,
        takes_stored_filters=True,
    )
    summable = SUMMABLE

    def __init__(self, device: Device, comm: ProcessGroup) -> None:
        super().__init__(device, comm)
        self._shm = NativeShm(comm) if isinstance(comm, ShmGroup) else None

    @classmethod
    def is_available(cls) -> bool:
        return can_build()

    def rewrite(self, program: Program) -> Program:
        return index_directly(composites.for_kernels(program))

    def build(self, program: Program) -> None:
        """With a cold cache, the slow builds run side by side."""
        program = flattened(program)
        with ThreadPoolExecutor() as pool:
            files = {_FILES[operation.op] for operation in program.of(*_FILES)}
            for file in files | convolution.files_for_groups(program):
                pool.submit(file.library)
            load_kernels(x for loop in program.of(FUSED) for x in _source_of(loop).kernels())

    def empty(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        return _pool.empty(shape, dtype)

    def evaluate(
        self, op: Op, arrays: Sequence[Any], attrs: dict[str, Any], dtypes: Sequence[DType]
    ) -> list[Any]:
        if op is DISTINCT and (found := distinct_of(*arrays)) is not None:
            return [found]
        return super().evaluate(op, arrays, attrs, dtypes)

    def prepare(self, task: Task) -> Call:
        operation, attrs, inputs, outputs, writes_state = task
        op = operation.op
        if op is FUSED:
            source = _source_of(operation)
            if "merging" in attrs:
                return MergingUpdate(source, task).call_for(inputs)
            if attrs.get("tables"):
                return functools.partial(_update_rows, source, task)
            if source == COPYING and (call := transposing_call(inputs[0], outputs[0])):
                return call
            if len(source.folds) == len(outputs) and not operation.is_dynamic:
                inputs, outputs = in_memory_order(inputs, outputs)
            # A velocity that only decays ends up denormal, which is very slow on many processors.
            return loop_call(source, inputs, outputs, flushes_denormals=writes_state)
        if op is SCAN:
            return scan_call(self, task)
        if op in composites.NATIVE or op in resampling.NATIVE:
            op.result_types(inputs, attrs)  # raises for shapes that do not fit, which C would trust
        if op in NATIVE and (call := NATIVE[op](*inputs, *outputs, **attrs)):
            return call
        return super().prepare(task)

    def prepare_resizable(self, task: Task, sizes: Mapping[Symbol, int]) -> Resizable | None:
        operation = task.operation
        if operation.op is ALL_GATHER and self._shm and self._has_one_part_each(operation):
            split = gathered_from(operation).split
            return self._shm.resizable_all_gather(
                operation.output.dtype, lambda: substitute(split, sizes)
            )
        if "merging" in task.attrs:
            return MergingUpdate(_source_of(operation), task)
        return bags.resizable_bag(task) if operation.op is BAG else None

    def prepare_staged(self, task: Task, frame: Frame) -> Call | None:
        operation, op = task.operation, task.operation.op
        operands = *operation.inputs, *operation.outputs
        if op.view and all(x.is_dynamic for x in operands):
            return staged_view(operation, frame, self.copy)
        if op is FUSED and "tables" not in task.attrs:
            aiming = aim_of if runs_over_tokens(operands) else None
        elif op in (MATMUL, MIXED_MATMUL, AFFINE):
            aiming = products.aim_of if len(operation.output.shape) == 2 else None
        elif op in composites.NATIVE:
            aiming = None
        else:
            return None
        return staged_kernel(task, frame, self.prepare, aiming)

    def copy(self, source: Any, target: np.ndarray, writes_state: bool = False) -> Call:
        if target.ndim > MOST_AXES:
            return super().copy(source, target)
        return transposing_call(source, target) or loop_call(COPYING, [source], [target])

    def unless_zero(self, number: np.ndarray, call: Callable[[], object]) -> Call:
        return unless_zero(number, call)

    def barrier(self, tag: Tag, detail: str = "") -> Call:
        if self._shm:
            return self._shm.handshake(record_of(tag, b"", detail))
        return super().barrier(tag, detail)

    def all_gather(self, operation: Operation, parts: Sequence[Any], whole: Any) -> list[Call]:
        if not (self._shm and self._has_one_part_each(operation)) or operation.is_dynamic:
            return super().all_gather(operation, parts, whole)
        placement = gathered_from(operation)
        own = self.copy(parts[0], whole[placement.span(self.comm.rank)])
        return [own, *self._shm.all_gather(whole, placement.counts)]

    def _has_one_part_each(self, gather: Operation) -> bool:
        placement = gathered_from(gather)
        return placement.axis == 0 and len(placement.split) == self.comm.size

    def make(self, call: Call) -> None:
        make(chain([call]) if isinstance(call, FastPath) else call)

    def link(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        """Join each run of native calls, so that Python is not entered between them."""
        linked: list[Any] = []
        for is_native, run in itertools.groupby(in_stages(calls, self.link), _is_native):
            members = list(run)
            linked += [chain(in_sequences(members))] if is_native else members
        return linked


def _is_native(call: Call) -> bool:
    return isinstance(call, NativeCall | FastPath)


def _update_rows(source: LoopSource, task: Task) -> None:
    *operands, ids = task.inputs
    ids = np.ascontiguousarray(ids, np.int64)
    updated = [Rows(table, ids) for table in task.outputs]
    for position, rows in zip(task.attrs["tables"], updated, strict=True):
        if operands[position].ctypes.data != rows.table.ctypes.data:
            rows.table[...] = operands[position]
        operands[position] = rows
    make(loop_call(source, operands, updated, flushes_denormals=task.writes_state))


def _source_of(loop: Operation) -> LoopSource:
    """Dynamic loops ask at every run."""
    body = loop.attrs["body"]
    if body not in _loops:
        _loops[body] = loop_source(loop)
    return _loops[body]
