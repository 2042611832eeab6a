"""Turns operations, with the arrays that they will work on, into calls."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from dpt.backends.cpu.bags import bag_call, rank_call
from dpt.backends.cpu.calls import NativeCall, Rows, Summed, chain, loop_call
from dpt.backends.cpu.codegen import LoopSource, loop_source
from dpt.backends.cpu.kernels import driver, load_kernels
from dpt.backends.cpu.products import product_call, product_function
from dpt.compiler.fuse import MOST_AXES, reduction_of
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program
from dpt.ir.structural import FUSED
from dpt.ops.embedding import RANK
from dpt.ops.indexing import TAKE
from dpt.ops.linalg import MATMUL
from dpt.ops.sequences import BAG, UNBAG

Call: TypeAlias = NativeCall | Callable[[], object]

NATIVE: dict[Op, Callable[..., Call | None]] = {
    MATMUL: product_call,
    RANK: rank_call,
    # Ids are checked before they get here. Unless it may clip, NumPy takes into a spare buffer.
    TAKE: lambda table, ids, out: functools.partial(np.take, table, ids, 0, out, "clip"),
    BAG: lambda table, ids, lengths, out: bag_call(table, ids, lengths, out, is_reverse=False),
    UNBAG: lambda x, ids, lengths, out, rows: bag_call(out, ids, lengths, x, is_reverse=True),
}
"""For an op, (*inputs, *outputs, **attrs) -> a faster call than its array kernel, or None."""
_loops: weakref.WeakKeyDictionary[Program, tuple[LoopSource, object]] = weakref.WeakKeyDictionary()


def has_loops() -> bool:
    return driver() is not None


def build_kernels(program: Program) -> None:
    """With a cold cache, the two slow builds run side by side."""
    with ThreadPoolExecutor(1) as pool:
        if program.of(MATMUL):
            pool.submit(product_function)
        load_kernels(part for loop in program.of(FUSED) for part in _loop_of(loop)[0] if part)


def prepare(
    operation: Operation,
    attrs: dict[str, Any],
    inputs: Sequence[Any],
    outputs: Sequence[np.ndarray],
    writes_state: bool,
    is_native: bool,
) -> Call:
    """`attrs` are the operation's, with their symbols bound."""
    op, out = operation.op, outputs[-1]
    if op is FUSED:
        source, identity = _loop_of(operation)
        if tables := attrs.get("tables"):
            return functools.partial(_update_rows, source, tables, inputs, outputs, writes_state)
        # A velocity that only decays ends up denormal, which is very slow on many processors.
        return loop_call(source, inputs, outputs, identity, flushes_denormals=writes_state)
    if is_native and op in NATIVE and (call := NATIVE[op](*inputs, *outputs, **attrs)):
        return call
    if op.updates and op.kernel and inputs[0].ctypes.data == out.ctypes.data:
        return functools.partial(op.kernel, np, *inputs, **attrs)
    dtypes = [x.dtype for x in outputs]
    return lambda: list(map(np.copyto, outputs, op.evaluate_all(np, inputs, attrs, dtypes)))


def _update_rows(
    source: LoopSource,
    tables: Sequence[int],
    inputs: Sequence[Any],
    outputs: Sequence[np.ndarray],
    writes_state: bool,
) -> None:
    *operands, ids = inputs
    ids = np.ascontiguousarray(ids, np.int64)
    updated = [Rows(table, ids) for table in outputs]
    for position, rows in zip(tables, updated, strict=True):
        if operands[position].ctypes.data != rows.table.ctypes.data:
            rows.table[...] = operands[position]
        operands[position] = rows
    make(loop_call(source, operands, updated, flushes_denormals=writes_state))


def _loop_of(loop: Operation) -> tuple[LoopSource, object]:
    """Its source, and the identity of its reduction. Dynamic loops ask at every run."""
    body = loop.attrs["body"]
    if body not in _loops:
        reduction = reduction_of(loop)
        identity = reduction.op.identity if reduction else None
        _loops[body] = loop_source(loop), identity(loop.outputs[-1].dtype) if identity else 0
    return _loops[body]


def copy_call(source: np.ndarray | Summed, target: np.ndarray) -> Call:
    if target.ndim <= MOST_AXES:
        return loop_call(LoopSource(None, None), [source], [target])
    return array_copy_call(source, target)


def array_copy_call(source: Any, target: np.ndarray) -> Call:
    return functools.partial(np.copyto, target, source)


def make(call: Call) -> None:
    (chain([call]) if isinstance(call, NativeCall) else call)()


def link(calls: Sequence[Call]) -> list[Callable[[], object]]:
    """Join each run of native calls, so that Python is not entered between them."""
    linked: list[Any] = []
    for is_native, run in itertools.groupby(calls, lambda call: isinstance(call, NativeCall)):
        members: list[Any] = list(run)
        linked += [chain(members)] if is_native else members
    return linked
