"""Has convolutions work on filters as they are stored, [O, C, height, width], with no copy that
puts their channels last. A late layer's filters are larger than its images.
"""

from typing import Any

from dpt.compiler.specialize import prune
from dpt.ir.op import Op, Type, Typed
from dpt.ir.program import Operation, Program, Value
from dpt.ops.casting import COPY
from dpt.ops.convolution import CONVOLUTION, TO_FILTERS, TO_IMAGES
from dpt.ops.shapes import RESHAPE, TRANSPOSE
from dpt.ops.windows import to_channels_first, to_channels_last


def _stored_type(x: Typed, g: Typed, **attrs: Any) -> Type:
    shape, dtype = TO_FILTERS.result_type([x, g], attrs)
    return Type(tuple(shape[axis] for axis in to_channels_first(4)), dtype)


def _to_stored_filters(xp: Any, x: Any, g: Any, **attrs: Any) -> Any:
    assert TO_FILTERS.kernel
    return TO_FILTERS.kernel(xp, x, g, **attrs).transpose(to_channels_first(4))


TO_STORED_FILTERS = Op(
    "convolution_to_stored_filters",
    _stored_type,
    _to_stored_filters,
    cuts=TO_FILTERS.cuts,
    samples=TO_FILTERS.samples,
)


def use_stored_filters(program: Program) -> Program:
    """For a program that has its copies."""
    if not program.of(CONVOLUTION, TO_IMAGES, TO_FILTERS):
        return program
    producers, consumers = program.producers(), program.consumers()
    absorbed: set[Operation] = set()

    def uncopied(filters: Value) -> Value:
        if (copy := producers[filters]).op is not COPY:
            return filters
        if not _turns(turn := producers[copy.inputs[0]], to_channels_last(4)):
            return filters
        source = producers[turn.inputs[0]].op
        return turn.output if source is RESHAPE or not source.view else filters

    def only_reader(operation: Operation) -> Operation | None:
        readers = consumers[operation.output]
        return readers[0] if len(readers) == 1 else None

    def rewritten(operation: Operation) -> Operation:
        if operation.op in (CONVOLUTION, TO_IMAGES):
            return operation.replace(inputs=(operation.inputs[0], uncopied(operation.inputs[1])))
        last = only_reader(operation) if operation.op is TO_FILTERS else None
        if last is None or not _turns(last, to_channels_first(4)):
            return operation
        absorbed.add(last)
        if (copy := only_reader(last)) and copy.op is COPY:
            absorbed.add(last := copy)
        return operation.replace(op=TO_STORED_FILTERS, outputs=last.outputs)

    return prune(Program(rewritten(x) for x in program if x not in absorbed))


def _turns(operation: Operation, perm: tuple[int, ...]) -> bool:
    return operation.op is TRANSPOSE and operation.attrs["perm"] == perm
