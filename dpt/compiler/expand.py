"""Writes out the composite ops for which a backend has no kernel."""

from collections.abc import Callable

from dpt.ir.program import Operation, Program, Value
from dpt.ops.composites import DEFINITIONS, written_out
from dpt.tensor.provenance import attributed_to, within


def expand(program: Program, has_kernel: Callable[[Operation], bool] = lambda _: False) -> Program:
    result = Program()
    replaced: dict[Value, Value] = {}
    for operation in program:
        if not replaced.keys().isdisjoint(operation.inputs):
            operation = operation.replace(
                inputs=tuple(replaced.get(x, x) for x in operation.inputs)
            )
        if operation.op not in DEFINITIONS or has_kernel(operation):
            result.operations.append(operation)
            continue
        definition, stem = DEFINITIONS[operation.op], operation.outputs[0].name
        with attributed_to(operation.source, operation.sequence_number), within(operation.block):
            steps, outputs = written_out(definition, operation.inputs, operation.attrs, stem)
        result.operations += steps
        for old, new in zip(operation.outputs, outputs, strict=True):
            replaced[old] = new
            new.mark(old.role or new.role)
    return result
