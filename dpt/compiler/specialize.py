"""Binds a program's symbols to the sizes of its feeds, and drops what then need not run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dpt.ir.body import body_of
from dpt.ir.dims import Symbol, is_counted, same_shape, substitute
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT, FEED, STORE
from dpt.ir.varying import derived
from dpt.ops.checks import REQUIRE
from dpt.ops.found_sizes import COUNT, MEASURE
from dpt.ops.scan import SCAN, narrowed


def specialize(program: Program, sizes: Mapping[Symbol, int]) -> Program:
    """Shapes are inferred afresh, so this is where feeds that do not fit together are refused."""
    bound: dict[Value, Value] = {}
    return Program([_specialized(operation, sizes, bound) for operation in program])


def check_sizes(operation: Operation, sizes: Mapping[Symbol, int]) -> None:
    """Raise unless this operation alone holds for these sizes."""
    _specialized(operation, sizes, {})


def _specialized(
    operation: Operation, sizes: Mapping[Symbol, int], bound: dict[Value, Value]
) -> Operation:
    """`bound` has the new version of each value met so far, and gains this operation's."""
    for value in (*operation.inputs, *operation.outputs):
        if value not in bound:
            bound[value] = value.replace(shape=substitute(value.shape, sizes))
    specialized = operation.replace(
        inputs=tuple(bound[value] for value in operation.inputs),
        outputs=tuple(bound[value] for value in operation.outputs),
        attrs={key: substitute(item, sizes) for key, item in operation.attrs.items()},
    )
    _check(operation, specialized)
    if (body := body_of(operation)) and body.symbols:
        specialize(body, sizes)  # for its checks
    return specialized


def size_assumptions(program: Program) -> list[Operation]:
    """The operations that hold only for some token counts or found sizes, by trying others."""
    counts = dict.fromkeys(x.attrs["tokens"] for x in program.of(FEED) if "tokens" in x.attrs)
    counts |= dict.fromkeys(dim for x in program.of(MEASURE, COUNT) for dim in x.attrs["dims"])
    unrelated = {symbol: 2**31 - 1 + 2 * i for i, symbol in enumerate(counts)}
    emptied = {symbol: 0 for symbol in counts if is_counted(symbol)}
    assumptions = []
    for operation in filter(lambda operation: operation.is_dynamic, program if counts else ()):
        try:
            check_sizes(operation, unrelated)
            if emptied:
                check_sizes(operation, unrelated | emptied)
        except ValueError:
            assumptions.append(operation)
    return assumptions


def _check(declared: Operation, bound: Operation) -> None:
    if bound.op.infer is None:
        return
    try:
        shapes = [kind.shape for kind in bound.op.result_types(bound.inputs, bound.attrs)]
    except ValueError as error:
        raise ValueError(f"{error} (at {bound.source})") from None
    # The gradient was derived for sizes that are equal, so a symbol may not turn out to stretch.
    stretched = bound.op.elementwise and any(
        isinstance(dim, Symbol) and isinstance(size, int) and size != full
        for before, after in zip(declared.inputs, bound.inputs, strict=True)
        for dim, size, full in zip(
            before.shape[::-1], after.shape[::-1], shapes[0][::-1], strict=False
        )
    )
    if stretched or not all(map(same_shape, shapes, [value.shape for value in bound.outputs])):
        given = " and ".join(str(list(value.shape)) for value in bound.inputs)
        raise ValueError(
            f"{bound.op}: shapes {given} must agree in the sizes that vary (at {bound.source})"
        )


def prune(program: Program) -> Program:
    """Keep only what leads to a fetch, a check or the last store to some state."""
    kept: list[Operation] = []
    needed: set[Value] = set()
    stored: set[str] = set()
    measurers = program.measurers()
    for operation in reversed(program.operations):
        if operation.op is STORE:
            if operation.attrs["name"] in stored:
                continue
            stored.add(operation.attrs["name"])
        if operation.op.effect or not needed.isdisjoint(operation.outputs):
            kept.append(narrowed(operation, needed) if operation.op is SCAN else operation)
            needed.update(kept[-1].inputs)
            for size in measurers and measurers.keys() & operation.symbols:
                needed.update(measurers[size].outputs)
    return Program(reversed(kept))


def fold_constants(program: Program) -> Program:
    """Evaluate scalar arithmetic on constants, ops with no inputs and checks that pass, once."""
    result = Program()
    known: dict[Value, np.ndarray] = {}
    for operation in program:
        op = operation.op
        if op is REQUIRE and (failures := known.get(operation.inputs[0])) == 0:
            result.add(CONSTANT, (), operation.output, operation.source, value=failures)
        elif (
            op.kernel
            and not (op.effect or op.several)
            and all(x in known for x in operation.inputs)
            and not operation.is_dynamic
            and not (operation.inputs and operation.output.shape)
        ):
            output = operation.output
            arrays = [known[value] for value in operation.inputs]
            names, attrs = " ".join(operation.attrs), operation.attrs.values()
            array = derived(_evaluate, op, output.dtype, names, *attrs, *arrays)
            result.add(CONSTANT, (), output, operation.source, value=array)
            if not output.shape:
                known[output] = array
        else:
            result.operations.append(operation)
    return prune(result)


def _evaluate(op: Op, dtype: DType, names: str, *operands: Any) -> np.ndarray:
    """The operands are the attributes that `names` lists, and then the inputs."""
    attrs = dict(zip(names.split(), operands, strict=False))
    return op.evaluate(operands[len(attrs) :], attrs, dtype)
