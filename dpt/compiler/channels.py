"""Keeps images and volumes channels-last from one convolution or pooling to the next.

Those ops are recorded between two transposes. Whatever works on their results element by element,
or along axes, is moved in front of the transpose, until that meets its inverse and both vanish.
"""

from dpt.compiler.specialize import prune
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ops.convolution import CONVOLUTION, TO_IMAGES
from dpt.ops.patches import FOLD
from dpt.ops.pooling import POOLINGS
from dpt.ops.reductions import SUM
from dpt.ops.resampling import RESAMPLE, TO_ENTRIES
from dpt.ops.shapes import RESHAPE, TRANSPOSE
from dpt.ops.slicing import CONCAT, SLICE, UNSLICE
from dpt.ops.windows import to_channels_first, to_channels_last

_WITH_TABLES = (RESAMPLE, TO_ENTRIES)
"""Only their first input is an image."""
_ALONG_AN_AXIS = (CONCAT, SLICE, UNSLICE, *_WITH_TABLES)
_REWORKING = (RESHAPE, TRANSPOSE, SUM, *_WITH_TABLES)
"""Layers for volumes, and the shuffles, pass their images through these."""


def keep_channels_last(program: Program) -> Program:
    if not program.of(CONVOLUTION, TO_IMAGES, *POOLINGS):
        return program
    result = Program()
    images: set[Value] = set()
    """Channels-last values that come from those ops."""
    turned: dict[Value, Value] = {}
    """For a channels-first value, the one of `images` that it is a transpose of."""
    equals: dict[Value, Value] = {}

    def view(op: Op, value: Value, source: str, **attrs: object) -> Value:
        shape = op.result_type([value], attrs).shape
        output = value.replace(name=f"{value.name}.{op}", shape=shape)
        return result.add(op, [value], output, source, **attrs)

    def last(value: Value, rank: int, source: str) -> Value:
        if not value.shape or (value in turned and len(value.shape) == rank):
            return turned.get(value, value)
        if len(value.shape) < rank:
            value = view(RESHAPE, value, source, shape=((1,) * rank + value.shape)[-rank:])
        return view(TRANSPOSE, value, source, perm=to_channels_last(rank))

    for operation in program:
        inputs, source = tuple(equals.get(x, x) for x in operation.inputs), operation.source
        op, operation = operation.op, operation.replace(inputs=inputs)
        perm = operation.attrs["perm"] if op is TRANSPOSE else None
        rank = len(operation.outputs[0].shape) if operation.outputs else 0
        if perm == to_channels_last(rank) and inputs[0] in turned:
            equals[operation.output] = turned[inputs[0]]
        elif any(x in turned and _follows(operation, x) for x in inputs):
            attrs, output = _turned_attrs(operation, rank), operation.output
            shape = tuple(output.shape[axis] for axis in to_channels_last(rank))
            image = turned[output] = output.replace(name=f"{output.name}.last", shape=shape)
            count = 1 if op in _WITH_TABLES else len(inputs)
            operands = [*(last(x, rank, source) for x in inputs[:count]), *inputs[count:]]
            turn = Operation(op, tuple(operands), (image,), attrs, source, block=operation.block)
            result.operations.append(turn)
            result.add(TRANSPOSE, [image], output, source, perm=to_channels_first(rank))
            images.add(image)
        else:
            result.operations.append(operation)
            if rank in (4, 5) and perm == to_channels_first(rank) and inputs[0] in images:
                turned[operation.output] = inputs[0]
            elif op in (CONVOLUTION, TO_IMAGES, FOLD, *POOLINGS) or (
                (op.elementwise or op in _REWORKING) and not images.isdisjoint(inputs)
            ):
                images.update(operation.outputs)
    return prune(result)


def _follows(operation: Operation, x: Value) -> bool:
    """Whether it can take on the layout of that input."""
    op = operation.op
    if operation.is_dynamic or op.several:
        return False
    return (
        x.shape == operation.output.shape
        if op.elementwise
        else bool(op.folds or op in _ALONG_AN_AXIS)
    )


def _turned_attrs(operation: Operation, rank: int) -> dict[str, object]:
    attrs, places = dict(operation.attrs), to_channels_first(rank)
    if operation.op.folds:
        attrs["axes"] = tuple(sorted(places[axis] for axis in attrs["axes"]))
    elif operation.op in _ALONG_AN_AXIS:
        attrs["axis"] = places[attrs["axis"]]
    return attrs
