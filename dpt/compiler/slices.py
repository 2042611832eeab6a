"""Spares the copies that come of splitting a tensor, as into queries, keys and values."""

from collections.abc import Collection

from dpt.compiler.specialize import prune
from dpt.ir.dims import is_bound, product, with_dim
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ops.arithmetic import ADD
from dpt.ops.shapes import RESHAPE
from dpt.ops.slicing import CONCAT, SLICE, UNSLICE


def join_slices(program: Program) -> Program:
    """The gradient of a split is a sum of parts that are padded with zeros. Make it a concat."""
    padded: dict[Value, list[Operation]] = {}

    def joined(operation: Operation) -> Operation:
        if operation.op not in (UNSLICE, ADD):
            return operation
        total = operation.output
        if operation.op is UNSLICE:
            axis, part = operation.attrs["axis"], operation.inputs[0]
            if is_bound((operation.attrs["start"], part.shape[axis], total.shape[axis])):
                padded[total] = [operation]
        elif len({x for x in operation.inputs if x in padded and x.shape == total.shape}) == 2:
            terms = [part for x in operation.inputs for part in padded.pop(x)]
            parts = padded[total] = sorted(terms, key=lambda part: part.attrs["start"])
            if _cover_an_axis(parts):
                inputs = tuple(part.inputs[0] for part in parts)
                attrs = {"axis": parts[0].attrs["axis"]}
                return operation.replace(op=CONCAT, inputs=inputs, attrs=attrs)
        return operation

    return prune(Program(map(joined, program)))


def _cover_an_axis(parts: list[Operation]) -> bool:
    axis, reached = parts[0].attrs["axis"], 0
    for part in parts:
        if [part.attrs[key] for key in ("axis", "start", "step")] != [axis, reached, 1]:
            return False
        reached += part.inputs[0].sizes[axis]
    return reached == parts[0].output.sizes[axis]


def slice_last(program: Program, readers: Collection[Op]) -> Program:
    """A reshape would copy a slice. For `readers`, which take any strides, swap the two."""
    producers, consumers = program.producers(), program.consumers()
    result = Program()
    for operation in program:
        swapped = None
        if operation.op is RESHAPE and all(x.op in readers for x in consumers[operation.output]):
            source = producers[operation.inputs[0]]
            if source.op is SLICE and source.is_view and operation.is_view:
                origin = producers[source.inputs[0]].op
                swapped = (origin is RESHAPE or not origin.view) and _swapped(source, operation)
        result.operations += swapped or [operation]
    return prune(result)


def _swapped(cut: Operation, reshape: Operation) -> list[Operation] | None:
    whole, part, axis = cut.inputs[0], reshape.output, cut.attrs["axis"]
    if cut.attrs["step"] != 1 or not part.nbytes or part.shape[:axis] != whole.shape[:axis]:
        return None
    old, new = (product(x.shape[axis + 1 :]) for x in (whole, part))
    start, size = cut.attrs["start"] * old, whole.shape[axis] * old
    if axis == len(part.shape) or start % new or size % new:
        return None
    shape = with_dim(part.shape, axis, size // new)
    reshaped = part.replace(name=f"{part.name}.whole", shape=shape)
    window = cut.attrs | {"start": start // new, "length": part.shape[axis]}
    return [
        reshape.replace(inputs=(whole,), outputs=(reshaped,), attrs={"shape": shape}),
        cut.replace(inputs=(reshaped,), outputs=(part,), attrs=window),
    ]
