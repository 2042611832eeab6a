"""Turns operations, with the arrays that they will work on, into calls."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.backends.cpu.calls import NativeCall, Summed, chain, loop_call
from dpt.backends.cpu.codegen import LoopSource, loop_source
from dpt.backends.cpu.kernels import driver, load_kernels
from dpt.backends.cpu.products import product_call
from dpt.compiler.fuse import reduction_of
from dpt.ir.program import Operation, Program
from dpt.ir.structural import FUSED
from dpt.ops.linalg import MATMUL

Call: TypeAlias = NativeCall | Callable[[], object]


def has_loops() -> bool:
    return driver() is not None


def build_kernels(program: Program) -> None:
    load_kernels(part for loop in program.of(FUSED) for part in loop_source(loop) if part)


def prepare(
    operation: Operation, inputs: Sequence[Any], outputs: Sequence[np.ndarray], writes_state: bool
) -> Call:
    if operation.op is FUSED:
        reduction = reduction_of(operation)
        identity = reduction.op.identity if reduction else None
        # A velocity that only decays ends up denormal, which is very slow on many processors.
        return loop_call(
            loop_source(operation),
            inputs,
            outputs,
            identity(outputs[-1].dtype) if identity else 0,
            flushes_denormals=writes_state,
        )
    (out,) = outputs
    if operation.op is MATMUL and has_loops() and (call := product_call(inputs[0], inputs[1], out)):
        return call

    def run_array_kernel() -> None:
        out[...] = operation.op.evaluate(inputs, operation.attrs, out.dtype)

    return run_array_kernel


def copy_call(source: np.ndarray | Summed, target: np.ndarray) -> Call:
    if has_loops() and target.ndim <= 2:
        return loop_call(LoopSource(None, None), [source], [target])
    return functools.partial(np.copyto, target, source)  # type: ignore[arg-type]


def link(calls: Sequence[Call]) -> list[Callable[[], object]]:
    """Join each run of native calls, so that Python is not entered between them."""
    linked: list[Any] = []
    for is_native, run in itertools.groupby(calls, lambda call: isinstance(call, NativeCall)):
        members: list[Any] = list(run)
        linked += [chain(members)] if is_native else members
    return linked
