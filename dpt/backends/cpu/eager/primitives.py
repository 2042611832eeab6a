"""Loops of one op each, from which the interpreter makes any expression.

The arithmetic of a type is built all at once, and a function such as `exp` by itself. So there are
few builds, and they serve every script from then on.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from dpt.backends.cpu.kernels import kernel_address, load_kernels
from dpt.backends.cpu.loops.codegen import LoopSource, loop_source
from dpt.compiler.fuse import as_loop
from dpt.ir.op import REGISTRY, DType, Op
from dpt.ir.program import Operation, Value
from dpt.ops.casting import CAST, COPY

_USUAL_TYPES = tuple(map(np.dtype, ("bool", "int64", "float32", "float64")))


class Signature(NamedTuple):
    op: Op
    inputs: tuple[DType, ...]
    output: DType


@functools.cache
def calls_function(op: Op) -> bool:
    return re.search(r"\w\(", op.expression or "") is not None


@functools.cache
def primitive_address(signature: Signature) -> int | None:
    """That of a Body which takes no operand as a single number."""
    family = _arithmetic(signature.inputs[-1])
    members = family if signature in family else [signature]
    load_kernels(_source(member).body or "" for member in members)
    return kernel_address(_source(signature).body)


@functools.cache
def reducing_source(op: Op, dtype: DType) -> LoopSource:
    """It folds each tile after the body, in an order that the other operands do not change."""
    source = _source(Signature(op, (dtype,), dtype), axes=(0,))
    load_kernels(source.kernels())
    return source


@functools.cache
def _arithmetic(dtype: DType) -> list[Signature]:
    """An op's first sample shows which of its operands are masks."""
    family = [Signature(CAST, (dtype,), other) for other in _USUAL_TYPES]
    for op in list(REGISTRY.values()):
        if op.expression and op.samples and not calls_function(op) and op not in (CAST, COPY):
            sample = op.samples[0]
            inputs = [np.empty((), dtype if x.kind is float else x.kind) for x in sample.inputs]
            if inputs[-1].dtype == dtype:
                output = op.result_type(inputs, sample.attrs).dtype
                family.append(Signature(op, tuple(x.dtype for x in inputs), output))
    return family


def _source(signature: Signature, **attrs: object) -> LoopSource:
    inputs = tuple(Value("", (1,), dtype) for dtype in signature.inputs)
    operation = Operation(signature.op, inputs, (Value("", (1,), signature.output),), attrs)
    return loop_source(as_loop(operation, lambda _: True))
