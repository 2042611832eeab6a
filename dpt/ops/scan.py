"""The op that runs a body once for each position of some sequences. Users call `dpt.scan`.

Its inputs, like its body's, are the `carries`, then a sequence for each of `input_axes`, and then
whatever every step reads whole. Its outputs are the last carries, and then a stack for each of
`output_axes`. Those axes are where time lies; the body's values lack them.

It declares no gradient and no cuts. The first comes from how the body was recorded, since a program
does not show a `detach`, and the partitioner finds the second by placing the body.
"""

from collections.abc import Collection, Sequence
from typing import Any

from dpt.ir.body import Body, leading_to
from dpt.ir.dims import Dim, Shape, Symbol, same_shape
from dpt.ir.evaluator import Evaluator
from dpt.ir.op import Draw, Op, Sample, Type, Typed
from dpt.ir.program import Operation, Value, describe
from dpt.ir.varying import is_int
from dpt.ops.arithmetic import ADD
from dpt.tensor import dtypes

TimeAxes = tuple[int, ...]


def with_time(shape: Shape, axis: int | None, length: Dim) -> Shape:
    return shape if axis is None else (*shape[:axis], length, *shape[axis:])


def time_axes(carries: int, axes: TimeAxes, count: int) -> list[int | None]:
    """For each of `count` inputs or outputs, the axis of time, or None if it has none."""
    return [*[None] * carries, *axes, *[None] * (count - carries - len(axes))]


def _scanned(
    *inputs: Typed,
    body: Body,
    carries: int,
    length: Dim,
    input_axes: TimeAxes,
    output_axes: TimeAxes,
    reverse: bool,
) -> list[Type]:
    is_length = isinstance(length, Symbol) or (is_int(length) and length >= 0)
    if not (
        is_length
        and 0 <= carries == len(body.outputs) - len(output_axes)
        and carries + len(input_axes) <= len(inputs) == len(body.inputs)
    ):
        raise ValueError("its inputs and attributes do not fit its body")

    def whole(values: Sequence[Value], axes: TimeAxes) -> list[Type]:
        pairs = list(zip(values, time_axes(carries, axes, len(values)), strict=True))
        if not all(type(axis) is int for axis in axes) or not all(
            0 <= (axis or 0) <= len(x.shape) for x, axis in pairs
        ):
            raise ValueError(f"time cannot lie on the axes {list(axes)}")
        return [Type(with_time(x.shape, axis, length), x.dtype) for x, axis in pairs]

    taken, given = whole(body.inputs, input_axes), whole(body.outputs, output_axes)
    for x, wanted in zip((*inputs, *given[:carries]), (*taken, *taken[:carries]), strict=True):
        if x.dtype != wanted.dtype or not same_shape(x.shape, wanted.shape):
            raise ValueError(f"{describe(x)} stands where {describe(wanted)} belongs")
    return given


class _ArrayEvaluator(Evaluator):
    def __init__(self, xp: Any) -> None:
        super().__init__()
        self._xp = xp

    def apply(self, operation: Operation, inputs: list[Any]) -> list[Any]:
        types = [value.dtype for value in operation.outputs]
        return operation.op.evaluate_all(self._xp, inputs, operation.attrs, types)

    def check_sizes(self, operation: Operation, inputs: list[Any]) -> None:
        raise AssertionError("a body finds no sizes")


def _scan(
    xp: Any,
    *arrays: Any,
    body: Body,
    carries: int,
    length: int,
    input_axes: TimeAxes,
    output_axes: TimeAxes,
    reverse: bool,
) -> list[Any]:
    evaluator = _ArrayEvaluator(xp)
    values = evaluator.values
    for value, array in zip(body.inputs, arrays, strict=True):
        values[value] = array.astype(value.dtype, copy=False)  # half precision arrives widened
    evaluator.walk((operation for operation in body.work if not operation.inputs), {})
    repeated = [operation for operation in body.work if operation.inputs]
    sliced = zip(body.inputs[carries:], input_axes, strict=False)
    sequences = [(x, axis, values[x]) for x, axis in sliced]
    stacks = [
        (y, axis, xp.empty(with_time(y.shape, axis, length), y.dtype))
        for y, axis in zip(body.outputs[carries:], output_axes, strict=True)
    ]
    carried = [values[x] for x in body.inputs[:carries]]
    for step in range(length)[:: -1 if reverse else 1]:
        values.update(zip(body.inputs, carried, strict=False))
        for x, axis, sequence in sequences:
            values[x] = sequence[_at(axis, step)]
        evaluator.walk(repeated, {})
        for y, axis, stack in stacks:
            stack[_at(axis, step)] = values[y]
        carried = [values[y] for y in body.outputs[:carries]]
    return [*carried, *(stack for _, _, stack in stacks)]


def _at(axis: int, step: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, step, ...)


def _onnx_scan(
    graph: Any,
    results: Sequence[Typed],
    *inputs: Value,
    body: Body,
    carries: int,
    length: Dim,
    input_axes: TimeAxes,
    output_axes: TimeAxes,
    reverse: bool,
) -> list[str]:
    """A Loop, since ONNX Runtime's Scan refuses a length of 0."""

    def run_step(turn: str) -> Sequence[Value]:
        step = graph("Sub", graph.size(length - 1), turn) if reverse else turn
        axes = time_axes(carries, input_axes, len(inputs))
        for value, x, axis in list(zip(body.inputs, inputs, axes, strict=True))[carries:]:
            whole = graph.name_of(x)
            graph.define(value, whole if axis is None else graph("Gather", x, step, axis=axis))
        for operation in body.work:
            graph.add(operation)
        return body.outputs

    made = graph.loop(length, dict(zip(body.inputs[:carries], inputs, strict=False)), run_step)
    for position, axis in enumerate(output_axes, carries):
        shape = body.outputs[position].shape
        stack = graph.reshape(made[position], (length, *shape))  # an empty one has no known shape
        order = with_time(tuple(range(1, len(shape) + 1)), axis, 0)
        made[position] = graph("Transpose", graph.flip(stack, 0) if reverse else stack, perm=order)
    return made


def _running_sum(axis: int, reverse: bool) -> Sample:
    """Of integers, since a body has one type and the floats of a sample are drawn in several."""
    total, x, new = (Value(name, (5, 2), dtypes.int64) for name in ("total", "x", "new"))
    return Sample(
        Draw((5, 2), kind=int),
        Draw(with_time((5, 2), axis, 3), kind=int),  # type: ignore[arg-type]
        body=Body([total, x], [Operation(ADD, (total, x), (new,))], [new, total]),
        carries=1,
        length=3,
        input_axes=(axis,),
        output_axes=(2 - axis,),
        reverse=reverse,
    )


SCAN = Op(
    "scan",
    _scanned,
    _scan,
    several=True,
    onnx=_onnx_scan,
    samples=[_running_sum(0, reverse=False), _running_sum(1, reverse=True)],
)


def narrowed(scan: Operation, wanted: Collection[Value]) -> Operation:
    """The scan with the `wanted` outputs, and only the carries, inputs and work that they need."""
    body, carries = scan.attrs["body"], scan.attrs["carries"]
    outputs = {position for position, y in enumerate(scan.outputs) if y in wanted}
    if len(outputs) == len(scan.outputs):
        return scan
    while True:
        work = leading_to([body.outputs[i] for i in outputs], body.work)
        read = {body.outputs[i] for i in outputs}.union(*(x.inputs for x in work))
        inputs = {position for position, x in enumerate(body.inputs) if x in read}
        carried = {position for position in inputs | outputs if position < carries}
        if carried <= outputs:
            break
        outputs |= carried

    def kept(items: Sequence[Any], positions: set[int], first: int = 0) -> tuple[Any, ...]:
        return tuple(item for position, item in enumerate(items, first) if position in positions)

    inputs |= carried
    attrs = scan.attrs | {
        "body": Body(kept(body.inputs, inputs), work, kept(body.outputs, outputs)),
        "carries": len(carried),
        "input_axes": kept(scan.attrs["input_axes"], inputs, carries),
        "output_axes": kept(scan.attrs["output_axes"], outputs, carries),
    }
    return scan.replace(
        inputs=kept(scan.inputs, inputs), outputs=kept(scan.outputs, outputs), attrs=attrs
    )
