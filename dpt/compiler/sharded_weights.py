"""Keeps weights and their optimizer state in shards, by rows, as `shard_parameters` asks.

It starts from the program as it is partitioned without the option, and changes only where
Replicated values lie. Each element is still computed by the same ops, and so has the same bits.
"""

from collections.abc import Collection

from dpt.compiler.assignment import ShardAssignment
from dpt.compiler.localize import is_replicated
from dpt.compiler.ragged import shard_tokens
from dpt.compiler.specialize import prune
from dpt.ir.dims import Dim, Symbol
from dpt.ir.placement import PARTIAL, REPLICATED, Sharded
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_REDUCE, LOAD, LOOKUP, REDUCE_SCATTER, SHARD, STORE, WHOLE
from dpt.ops.embedding import DISTINCT, PUT_ROWS
from dpt.ops.found_sizes import COUNT
from dpt.ops.indexing import SCATTER_ADD, TAKE
from dpt.ops.owners import LOCATE
from dpt.ops.reductions import SUM
from dpt.ops.sequences import BAG
from dpt.tensor.dtypes import bool_, int64


def shard_weights(
    program: Program, assignment: ShardAssignment, names: Collection[str], is_bitwise: bool
) -> Program:
    """Where a sharded value is needed whole it gets a `whole` op, which `gather_late` replaces."""
    sharder = _Sharder(program, assignment, set(names), is_bitwise)
    for operation in program:
        sharder.place(operation)
    return prune(sharder.result)


class _Sharder:
    def __init__(
        self, program: Program, assignment: ShardAssignment, names: set[str], is_bitwise: bool
    ) -> None:
        self.result = Program()
        self._assignment, self._names, self._is_bitwise = assignment, names, is_bitwise
        self._rows: dict[Value, Value] = {}
        """The sharded version of each Replicated value that has one."""
        self._scattered: set[Value] = set()
        """Those that are computed in shards alone."""
        self._wholes: dict[Value, Value] = {}
        self._wanted: set[Value] = set()
        """Those that go into sharded state, row for row."""
        self._table_rows: dict[Value, Dim] = {}
        """For the distinct ids of a sparse gradient, the length of their table."""
        self._offsets: dict[Value, Value] = {}
        """For the same ids, each one's row within the shard that owns it."""
        self._splits: dict[Dim, Sharded] = {}
        self._summed_shapes = [x.output.shape for x in program.of(ALL_REDUCE)]
        self._find_wanted(program)

    def _find_wanted(self, program: Program) -> None:
        distinct = {operation.output for operation in program.of(DISTINCT)}
        for operation in reversed(program.operations):
            op, inputs = operation.op, operation.inputs
            if op is STORE and operation.attrs["name"] in self._names:
                self._wanted.add(inputs[0])
            elif self._wanted.isdisjoint(operation.outputs):
                continue
            elif op.elementwise:
                self._wanted.update(x for x in inputs if _has_rows_of(x, operation.output))
            elif op in (PUT_ROWS, SCATTER_ADD) and (ids := inputs[1]) in distinct:
                self._table_rows.setdefault(ids, operation.output.shape[0])
                self._wanted.update(x for x in inputs if x is not ids)

    def place(self, operation: Operation) -> None:
        op, inputs = operation.op, operation.inputs
        if op in (LOAD, STORE) and operation.attrs["name"] in self._names:
            self._in_shards(operation, [self._rows_of(x, operation) for x in inputs])
        elif op is ALL_REDUCE and operation.output in self._wanted:
            attrs = {**operation.attrs, "is_ordered": self._is_bitwise}
            self._in_shards(operation.replace(op=REDUCE_SCATTER, attrs=attrs), list(inputs))
        elif op.elementwise and is_replicated(operation):
            self._place_elementwise(operation)
        elif self._is_on_owned_rows(operation):
            ids = inputs[1]
            own = [self._offsets[x] if x is ids else self._rows_of(x, operation) for x in inputs]
            self._in_shards(operation, own)
        elif op in (TAKE, BAG) and self._is_looked_up(inputs[0]):
            self._look_up(operation)
        elif op is SUM and self._is_summed_in_shards(operation):
            self._sum_in_shards(operation)
        else:
            self._as_it_was(operation)
            if op is DISTINCT and operation.output in self._table_rows:
                self._locate(operation)

    def _place_elementwise(self, operation: Operation) -> None:
        """One that is computed both ways is pruned to the way that is used."""
        cut = {x for x in operation.inputs if _has_rows_of(x, operation.output)}
        is_scattered = not self._scattered.isdisjoint(cut)
        if is_scattered or (cut and operation.output in self._wanted and self._can_cut(operation)):
            inputs = [
                self._rows_of(x, operation) if x in cut else self._whole(x, operation)
                for x in operation.inputs
            ]
            self._in_shards(operation, inputs)
        if not is_scattered:
            self._scattered.discard(operation.output)
            self._as_it_was(operation)

    def _can_cut(self, operation: Operation) -> bool:
        rows = operation.output.shape[0]
        return isinstance(rows, int) or rows in self._splits

    def _as_it_was(self, operation: Operation) -> None:
        inputs = tuple(self._whole(x, operation) for x in operation.inputs)
        self.result.operations.append(operation.replace(inputs=inputs))

    def _in_shards(self, operation: Operation, inputs: list[Value]) -> None:
        outputs = tuple(map(self._sharded_like, operation.outputs))
        self._scattered.update(operation.outputs)
        self.result.operations.append(operation.replace(inputs=tuple(inputs), outputs=outputs))

    def _sharded_like(self, value: Value) -> Value:
        rows = value.shape[0]
        split = self._splits[rows] if isinstance(rows, Symbol) else self._assignment.split(rows)
        self._rows[value] = value.replace(name=f"{value.name}.rows", placement=split)
        return self._rows[value]

    def _rows_of(self, value: Value, user: Operation) -> Value:
        if value not in self._rows:
            self.result.add(SHARD, [value], self._sharded_like(value), user.source)
        return self._rows[value]

    def _whole(self, value: Value, user: Operation) -> Value:
        if value not in self._scattered:
            return value
        if value not in self._wholes:
            self._wholes[value] = self.result.add(WHOLE, [self._rows[value]], value, user.source)
        return self._wholes[value]

    # Sums over rows, as for a gradient's norm.

    def _is_summed_in_shards(self, operation: Operation) -> bool:
        """Bitwise mode keeps the order of addition, so there the terms are gathered."""
        is_over_rows = operation.inputs[0] in self._scattered and 0 in operation.attrs["axes"]
        return is_over_rows and not (self._is_bitwise or operation.output.is_dynamic)

    def _sum_in_shards(self, operation: Operation) -> None:
        total, terms = operation.output, self._rows[operation.inputs[0]]
        part = total.replace(name=f"{total.name}.part", placement=PARTIAL)
        self.result.operations.append(operation.replace(inputs=(terms,), outputs=(part,)))
        self.result.add(ALL_REDUCE, [part], total, operation.source, cause="a sum over shards")

    # Tables, of which only the rows in use travel.

    def _is_looked_up(self, table: Value) -> bool:
        """A table whose gradient is dense is whole for a moment anyway."""
        if table not in self._scattered or table.is_dynamic:
            return False
        return table.shape[0] in self._table_rows.values() or table.shape not in self._summed_shapes

    def _look_up(self, operation: Operation) -> None:
        table, ids = self._rows[operation.inputs[0]], self._whole(operation.inputs[1], operation)
        outputs = operation.outputs
        attrs = {"cause": "a sharded table", "is_bag": operation.op is BAG}
        if operation.op is BAG:
            shape = (ids.shape[0], *table.shape[1:])
            rows = Value(f"{table.name}.used", shape, table.dtype, ids.placement)
            outputs = rows, ids.replace(name=f"{ids.name}.used")
        self.result.operations.append(
            Operation(LOOKUP, (table, ids), outputs, attrs, operation.source)
        )
        if operation.op is BAG:
            self._as_it_was(operation.replace(inputs=(*outputs, operation.inputs[2])))

    def _locate(self, distinct: Operation) -> None:
        """The ids are in rising order, so those of each shard are a run of them."""
        ids, source = distinct.output, distinct.source
        (total,), rows = ids.shape, self._table_rows[ids]
        assert isinstance(total, Symbol) and isinstance(rows, int)
        shards, table = range(self._assignment.shards), self._assignment.split(rows)
        self._splits[total] = Sharded(0, tuple(shard_tokens(total, i) for i in shards))
        counts = Value("owned", (len(shards),), int64, REPLICATED)
        offsets = Value("offsets", ids.shape, int64, REPLICATED)
        starts, dims = [table.span(i).start for i in shards], (total, *self._splits[total].split)
        sizes = tuple(Value(str(dim), (0, dim), bool_, REPLICATED) for dim in dims)
        self.result.operations += [
            Operation(LOCATE, (ids,), (counts, offsets), {"starts": tuple(starts)}, source),
            Operation(COUNT, (counts,), sizes, {"dims": dims}, source),
        ]
        self._offsets[ids] = self._rows_of(offsets, distinct)

    def _is_on_owned_rows(self, operation: Operation) -> bool:
        """Whether it is part of a sparse update, which each shard makes to its own rows."""
        op, inputs = operation.op, operation.inputs
        if op not in (TAKE, PUT_ROWS, SCATTER_ADD) or inputs[1] not in self._offsets:
            return False
        table = operation.output if op is SCATTER_ADD else inputs[0]
        return is_replicated(operation) and table.shape[0] == self._table_rows[inputs[1]]


def _has_rows_of(value: Value, result: Value) -> bool:
    """Whether an input of an elementwise op has the result's first axis, and not by stretching."""
    return 0 < len(value.shape) == len(result.shape) and value.shape[0] == result.shape[0]
