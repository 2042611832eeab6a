"""Has a linear layer, the loss after it and their gradient work through the rows tile by tile.

Each tile goes from its logits to their gradient before the next begins, so nothing is computed
twice. That takes a gradient which is known before the loss is, and logits that nothing else reads
whole. No one loss is looked for: it is enough that each op treats each row alone.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dpt.compiler.specialize import prune
from dpt.compiler.tiles import BY_TILES, ROWS, Tile, has_rows
from dpt.ir.body import Body, leading_to
from dpt.ir.dims import Shape, product, with_dim
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT, FETCH
from dpt.ops.casting import CAST
from dpt.ops.linalg import PRODUCTS
from dpt.ops.logic import WHERE
from dpt.ops.reductions import ARGMAX, MAX, SUM
from dpt.ops.shapes import BROADCAST_TO, RESHAPE, TRANSPOSE
from dpt.ops.slicing import SLICE, UNSLICE
from dpt.tensor import dtypes

LEAST_BYTES = 16 * 2**20
TILE_BYTES = 2**20
TILE_ROWS = 256
"""With fewer, the passes that each tile makes over the whole weight would begin to show."""
LARGE_TILE_ROWS = 4096
"""For a device on which those passes always show, since no tile would stay in its cache."""


def tile_logits(program: Program, most_rows: int | None = None) -> Program:
    scores = _leading_to_a_maximum(program)
    for logits in [x.output for x in program.of(*PRODUCTS) if x.output in scores and _is_large(x)]:
        if logits in program.producers():  # unless the tiles of other logits have taken it in
            program = _Tiler(program, logits, most_rows).tiled() or program
    return program


def _is_large(product: Operation) -> bool:
    logits = product.output
    if product.is_dynamic or len(logits.shape) != 2:
        return False
    return logits.nbytes >= LEAST_BYTES and logits.sizes[0] > TILE_ROWS and logits.sizes[1] > 1


def _leading_to_a_maximum(program: Program) -> set[Value]:
    """As logits do, in a softmax."""
    found: set[Value] = set()
    for operation in reversed(program.operations):
        op = operation.op
        if op is MAX or ((op.elementwise or op.view) and operation.output in found):
            found.update(operation.inputs)
    return found


class _Slice(NamedTuple):
    before: Shape
    axis: int
    start: int
    length: int
    step: int

    @property
    def after(self) -> Shape:
        return with_dim(self.before, self.axis, self.length)


class _Rows(NamedTuple):
    """How the leading axes of a value come from the rows of the logits.

    A tile goes on computing the rows that were sliced off, and they are left out of its results.
    """

    shape: Shape
    slices: tuple[_Slice, ...] = ()

    def __hash__(self) -> int:
        return len(self.shape)  # see SizeDict


_TURNED = _Rows(())
"""For the transpose of a matrix that has all the rows."""


class _Tiler:
    def __init__(self, program: Program, logits: Value, most_rows: int | None) -> None:
        self._program, self._producers = program, program.producers()
        self._root, self._all = self._producers[logits], _Rows(logits.shape[:1])
        self._classes, self._most_rows = logits.sizes[1], most_rows
        self._before, self._work, self._after = Program(), Program(), Program()
        """What makes the inputs of the tiles, a tile's own work, and what takes their outputs."""
        self._inputs: dict[Value, Value] = {}
        """By the value that stands for each in a tile."""
        self._tiled: dict[tuple[Value, _Rows | None], Value] = {}
        self._rows: dict[Value, _Rows] = {}
        """For the values that follow from the logits, row by row."""
        self._results: dict[Value, tuple[Value, _Rows]] = {}
        """Those, and what leaves the tiles as their products and sums, as they are in a tile."""
        self._later: set[Value] = set()
        """What can be had only once all tiles are done."""
        self._by_class: set[Value] = set()
        """What has an entry for each class, or is made of such, like a mask of the labels."""

    def tiled(self) -> Program | None:
        """None if the logits are needed whole."""
        earlier, later = list[Operation](), list[Operation]()
        for operation in self._program:
            if _is_row_wise(operation) and (
                self._is_wide(operation.output) or not self._by_class.isdisjoint(operation.inputs)
            ):
                self._by_class.add(operation.output)
            follows = not self._rows.keys().isdisjoint(operation.inputs)
            waits = not self._later.isdisjoint(operation.inputs)
            if operation is self._root:
                x, weight = operation.inputs
                self._follow(
                    operation, self._all, [self._by_rows(x, self._all), self._whole(weight)]
                )
            elif follows and not (waits or operation.is_dynamic) and self._take(operation):
                pass
            elif follows or waits:
                if operation.op.measures or any(map(self._cannot_leave, operation.inputs)):
                    return None
                self._later.update(operation.outputs)
                later.append(operation)
            else:
                (later if operation.op is FETCH else earlier).append(operation)
        return self._joined(earlier, later)

    def _joined(self, earlier: list[Operation], later: list[Operation]) -> Program:
        """The tiles stand as early as they can, so what has no part in them keeps its order."""
        read = {x for operation in later for x in operation.inputs}
        results = {value: pair for value, pair in self._results.items() if value in read}
        outputs = list(dict.fromkeys(inner for inner, _ in results.values()))
        body = Body(self._inputs, leading_to(outputs, self._work), outputs)
        inputs, root = tuple(self._inputs.values()), self._root
        small, width = max(TILE_ROWS, TILE_BYTES // (4 * self._classes)), root.inputs[0].sizes[1]
        tile = Tile(body, (small, self._most_rows or min(width, 2 * TILE_ROWS)))
        kinds = BY_TILES.result_types(inputs, {"tile": tile})
        made = {y: Value(f"{y.name}.all", *kind) for y, kind in zip(outputs, kinds, strict=True)}
        for value, (inner, rows) in results.items():
            self._give(value, made[inner], rows.slices if has_rows(inner) else ())
        tiles = Operation(
            BY_TILES,
            inputs,
            tuple(made.values()),
            {"tile": tile},
            root.source,
            root.sequence_number,
        )
        positions = {operation: i for i, operation in enumerate(self._program)}
        first = {x for x in earlier if positions[x] < positions[root] and x.op is not FETCH}
        sizes = [y for x in earlier if x.op.measures for y in x.outputs]
        first.update(leading_to([*inputs, *sizes], [*earlier, *self._before]))
        rest = sorted((x for x in earlier + later if x not in first), key=positions.__getitem__)
        ahead = [x for x in earlier if x in first]
        return prune(Program([*ahead, *self._before, tiles, *self._after, *rest]))

    def _is_wide(self, value: Value) -> bool:
        return value.shape[-1:] == (self._classes,)

    def _cannot_leave(self, value: Value) -> bool:
        return value in self._rows and (self._is_wide(value) or self._rows[value] == _TURNED)

    # Taking operations into the tile.

    def _take(self, operation: Operation) -> bool:
        op, attrs = operation.op, operation.attrs
        x, *others = (x for x in operation.inputs if x in self._rows)
        rows = self._rows[x]
        if len(operation.outputs) != 1 or any(self._rows[other] != rows for other in others):
            return False
        y, inner = operation.output, self._tiled[x, rows]
        if op in PRODUCTS:
            return not others and rows in (self._all, _TURNED) and self._take_product(operation, x)
        if rows == _TURNED:
            return False
        if op is TRANSPOSE and rows == self._all and attrs["perm"] == (1, 0):
            return self._note(y, _TURNED, self._add(self._work, op, inner, **attrs))
        if op is SUM and self._is_wide(x) and set(range(len(rows.shape))) <= set(attrs["axes"]):
            axes = (0,) if self._is_wide(y) else (0, 1)
            total = self._add(self._work, SUM, self._masked(inner, rows), axes=axes)
            return self._leave(y, total)
        if _is_row_wise(operation):
            fits = y.shape[:-1] == rows.shape and y.shape[-1] in (1, self._classes)
            return fits and self._follow(
                operation, rows, [self._in(x, rows) for x in operation.inputs]
            )
        if y.shape[-1:] != x.shape[-1:]:
            return False
        if op is RESHAPE:
            return self._note(y, rows._replace(shape=y.shape[:-1]), inner)
        if op is SLICE and attrs["axis"] < len(rows.shape):
            cut = _Slice(rows.shape, **attrs)
            keeps_most = 2 * product(cut.after) >= self._root.output.sizes[0]  # type: ignore[operator]
            return keeps_most and self._note(y, _Rows(cut.after, (*rows.slices, cut)), inner)
        if op is UNSLICE and rows.slices and attrs["axis"] < len(rows.shape):
            axis, start, step = (attrs[key] for key in ("axis", "start", "step"))
            if rows.slices[-1] == _Slice(y.shape[:-1], axis, start, x.sizes[axis], step):
                return self._note(
                    y, _Rows(y.shape[:-1], rows.slices[:-1]), self._masked(inner, rows)
                )
        return False

    def _take_product(self, operation: Operation, x: Value) -> bool:
        """The gradient of the layer's input, or of its weight."""
        (left, right), inner = operation.inputs, self._tiled[x, self._rows[x]]
        turn, is_turned = self._producers[left], self._rows[x] == _TURNED
        if left is x and right is not x:
            inputs = inner, self._by_rows(right, self._all) if is_turned else self._whole(right)
        elif not is_turned and turn.op is TRANSPOSE and turn.attrs["perm"] == (1, 0):
            rows = self._by_rows(turn.inputs[0], self._all)
            inputs = self._add(self._work, TRANSPOSE, rows, perm=(1, 0)), inner
        else:
            return False
        return self._leave(operation.output, self._copy(operation, inputs))

    def _follow(self, operation: Operation, rows: _Rows, inputs: Sequence[Value]) -> bool:
        return self._note(operation.output, rows, self._copy(operation, inputs))

    def _note(self, value: Value, rows: _Rows, inner: Value) -> bool:
        self._rows[value], self._tiled[value, rows] = rows, inner
        self._results[value] = inner, rows
        return True

    def _leave(self, value: Value, inner: Value) -> bool:
        if not has_rows(inner) and inner.dtype.name in ("float16", "bfloat16"):
            # Or the total would be rounded again after each tile.
            inner = self._add(self._work, CAST, inner, dtype=dtypes.float32)
        self._results[value] = inner, self._all
        self._later.add(value)
        return True

    def _copy(self, operation: Operation, inputs: Sequence[Value]) -> Value:
        """The operation, on matrices."""
        on_matrices = {"axes": (1,), "axis": 1, "shape": (ROWS, operation.output.shape[-1])}
        attrs = {key: on_matrices.get(key, item) for key, item in operation.attrs.items()}
        return self._add(self._work, operation.op, *inputs, **attrs)

    def _masked(self, inner: Value, rows: _Rows) -> Value:
        """With zeros in the rows that were sliced off."""
        if not rows.slices:
            return inner
        true = self._add(self._before, CONSTANT, value=np.ones(1, bool))
        zero = self._add(self._work, CONSTANT, value=np.zeros((), inner.dtype))
        return self._add(self._work, WHERE, self._by_rows(true, rows), inner, zero)

    # The tile's inputs and outputs.

    def _in(self, value: Value, rows: _Rows) -> Value:
        """What a row-wise operation reads in its place."""
        if (value, rows) in self._tiled:
            return self._tiled[value, rows]
        if product(value.shape[:-1]) == 1:
            return self._whole(value, value.shape[-1:])
        if value not in self._by_class or value.shape[:-1] != rows.shape:
            return self._by_rows(value, rows)
        producer = self._producers[value]
        inner = self._copy(producer, [self._in(x, rows) for x in producer.inputs])
        return self._tiled.setdefault((value, rows), inner)

    def _whole(self, value: Value, shape: Shape | None = None) -> Value:
        outer = value if shape is None else self._reshaped(self._before, value, shape)
        return self._input(outer, outer.shape)

    def _by_rows(self, value: Value, rows: _Rows) -> Value:
        if (value, rows) not in self._tiled:
            x, width = value, value.shape[-1]
            if x.shape[:-1] != rows.shape:
                x = self._add(self._before, BROADCAST_TO, x, shape=(*rows.shape, width))
            for cut in reversed(rows.slices):
                x = self._reshaped(self._before, x, (*cut.after, width))
                window = {"start": cut.start, "size": cut.before[cut.axis], "step": cut.step}
                x = self._add(self._before, UNSLICE, x, axis=cut.axis, **window)
            x = self._reshaped(self._before, x, (*self._all.shape, width))
            self._tiled[value, rows] = self._input(x, (ROWS, width))
        return self._tiled[value, rows]

    def _input(self, outer: Value, shape: Shape) -> Value:
        self._inputs[inner := Value(f"{outer.name}.tile", shape, outer.dtype)] = outer
        return inner

    def _give(self, value: Value, x: Value, slices: Iterable[_Slice]) -> None:
        """Define the program's `value` from `x`, which is an output of all the tiles."""
        for before, *window in slices:
            x = self._reshaped(self._after, x, (*before, x.shape[-1]))
            attrs = dict(zip(_Slice._fields[1:], window, strict=True))
            x = self._add(self._after, SLICE, x, **attrs)
        if x.dtype != value.dtype:
            x = self._add(self._after, CAST, x, dtype=value.dtype)
        self._after.add(RESHAPE, [x], value, self._root.source, shape=value.shape)

    def _reshaped(self, program: Program, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self._add(program, RESHAPE, x, shape=shape)

    def _add(self, program: Program, op: Op, *inputs: Value, **attrs: Any) -> Value:
        name = f"{self._root.output.name}.{op}_{len(program.operations)}"
        output = Value(name, *op.result_type(inputs, attrs))
        return program.add(op, inputs, output, self._root.source, **attrs)


def _is_row_wise(operation: Operation) -> bool:
    """Whether it works along the last axis alone."""
    op, attrs = operation.op, operation.attrs
    if operation.is_dynamic or len(operation.outputs) != 1 or not operation.output.shape:
        return False
    last = len(operation.output.shape) - 1
    if op.folds or op is ARGMAX:
        return attrs.get("axes", (attrs.get("axis"),)) == (last,)
    return op.elementwise or op is BROADCAST_TO
