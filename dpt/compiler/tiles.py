"""The op that runs a body on a few rows at a time, and its unrolling into a worker's program."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dpt.ir.body import Body
from dpt.ir.dims import Symbol
from dpt.ir.op import Cut, Op, Type, Typed
from dpt.ir.placement import PARTIAL, split_evenly
from dpt.ir.program import Operation, Program, Value
from dpt.ops.arithmetic import ADD
from dpt.ops.linalg import ADD_PRODUCT, MATMUL
from dpt.ops.slicing import CONCAT, SLICE

ROWS = Symbol("tile_rows")


@dataclass(frozen=True, eq=False)
class Tile:
    """The work on `ROWS` rows. An input without them is read whole, and such an output adds up."""

    body: Body
    sizes: tuple[int, int]
    """A tile has up to a quarter of a shard's rows, but that limit is kept between these."""

    def __repr__(self) -> str:
        return f"{{{'; '.join(operation.type for operation in self.body.work)}}}"


def has_rows(value: Value) -> bool:
    return value.shape[:1] == (ROWS,)


def _cuts(results: Sequence[Typed], *inputs: Typed, tile: Tile) -> Iterator[Cut]:
    yield Cut(
        tuple(0 if has_rows(x) else None for x in tile.body.inputs),
        tuple(0 if has_rows(y) else PARTIAL for y in tile.body.outputs),
    )


def _result_types(first: Typed, *others: Typed, tile: Tile) -> list[Type]:
    """The first input has rows."""
    outputs = tile.body.outputs
    return [
        Type((first.shape[0], y.shape[1]) if has_rows(y) else y.shape, y.dtype) for y in outputs
    ]


BY_TILES = Op("by_tiles", _result_types, cuts=_cuts, several=True)


def unroll_tiles(
    program: Program, lower: Callable[[Program], Program], adds_products: bool
) -> Program:
    """`lower` has the passes that the rest of this worker's program has been through."""
    result = Program()
    for operation in program:
        if operation.op is BY_TILES:
            work = list(_unrolled(operation, adds_products))
            lowered = lower(Body(dict.fromkeys(operation.inputs), work, operation.outputs))
            result.operations += Body((), lowered, ()).work
        else:
            result.operations.append(operation)
    return result


def _unrolled(operation: Operation, adds_products: bool) -> Iterator[Operation]:
    tile, source, rows = operation.attrs["tile"], operation.source, operation.inputs[0].sizes[0]
    small, large = tile.sizes
    count = max(1, -(-rows // max(small, min(large, rows // 4))))
    split = split_evenly(rows, count)
    parts: dict[Value, list[Value]] = {y: [] for y in operation.outputs}
    for number, length in enumerate(split.counts):
        body = tile.body.substitute({ROWS: length})
        values = {x: x.replace(name=f"{x.name}.{number}") for x in body.producers()}
        for symbolic, x, whole in zip(tile.body.inputs, body.inputs, operation.inputs, strict=True):
            if has_rows(symbolic):
                window = {"axis": 0, "start": split.span(number).start, "length": length, "step": 1}
                yield Operation(SLICE, (whole,), (values[x],), window, source)
            else:
                values[x] = whole
        outputs = list(zip(tile.body.outputs, body.outputs, operation.outputs, strict=True))
        totals = {y: whole for symbolic, y, whole in outputs if not has_rows(symbolic)}
        for step in body.work:
            y, inputs = step.output, tuple(values[x] for x in step.inputs)
            if y not in totals:
                yield step.replace(inputs=inputs, outputs=(values[y],))
                continue
            term = values[y]
            total = values[y] = totals[y] if number == count - 1 else term.replace()
            if not number:
                yield step.replace(inputs=inputs, outputs=(total,))
            elif adds_products and step.op is MATMUL:
                yield Operation(ADD_PRODUCT, (parts[totals[y]][-1], *inputs), (total,), {}, source)
            else:
                yield step.replace(inputs=inputs, outputs=(term,))
                yield Operation(ADD, (parts[totals[y]][-1], term), (total,), {}, source)
        for _, y, whole in outputs:
            parts[whole].append(values[y])
    for symbolic, whole in zip(tile.body.outputs, operation.outputs, strict=True):
        if has_rows(symbolic):
            yield Operation(CONCAT, tuple(parts[whole]), (whole,), {"axis": 0}, source)
