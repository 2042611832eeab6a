"""Makes one scan op of recorded operations, and leaves out of its body what need not repeat."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from dpt.ir.body import Body, leading_to
from dpt.ir.dims import Dim, SizeDict, with_dim
from dpt.ir.op import Cut, Linear
from dpt.ir.placement import PARTIAL
from dpt.ir.program import Operation, Value
from dpt.ir.structural import CONSTANT, FEED
from dpt.ops.casting import CAST, COPY
from dpt.ops.checks import REQUIRE
from dpt.ops.linalg import PRODUCTS
from dpt.ops.logic import WHERE
from dpt.ops.reductions import sum
from dpt.ops.scan import SCAN, with_time
from dpt.ops.shapes import BROADCAST_TO, TRANSPOSE, reshape_exactly, transpose
from dpt.ops.slicing import UNSLICE
from dpt.tensor.dispatch import apply, apply_all
from dpt.tensor.provenance import attributed_to, provenance
from dpt.tensor.tensor import Tensor

Later: TypeAlias = Callable[[], Tensor]
"""A tensor that can be had once the scan has been applied."""


class Stack(NamedTuple):
    """A value at all steps, which lie along `axis`."""

    tensor: Tensor
    axis: int

    def along(self, axis: int) -> Tensor:
        if axis == self.axis:
            return self.tensor
        others = tuple(own for own in range(self.tensor.ndim) if own != self.axis)
        return transpose(self.tensor, with_time(others, axis, self.axis))  # type: ignore[arg-type]


class ScanBuilder:
    """First ask it for results, then `apply` it, and then collect them.

    An operation that reads no carry and no sequence is applied once, before the scan.
    """

    def __init__(
        self,
        operations: Iterable[Operation],
        carries: Mapping[Value, tuple[Tensor, Value]],
        sequences: Mapping[Value, Stack],
        captured: Mapping[Value, Tensor],
    ) -> None:
        """`carries` has each one's first tensor and next value. A sequence may give a value that
        the operations could also compute.
        """
        self._carries, self._sequences = carries, sequences
        self._outside = {x: tensor for x, tensor in captured.items() if x not in carries}
        self._operations = [
            operation
            for operation in operations
            if operation.op is not FEED and not all(x in sequences for x in operation.outputs)
        ]
        self.producers = {x: operation for operation in self._operations for x in operation.outputs}
        self.varying = {*carries, *sequences}
        for operation in self._operations:
            if not self.varying.isdisjoint(operation.inputs):
                self.varying.update(operation.outputs)
        self._axes: dict[Value, int] = {}
        self.stacks = dict(sequences)
        """The sequences, and once it is applied, all that it stacked."""
        self._totals: dict[Value, Later] = {}
        self._checks: list[Later] = []

    def stack(self, value: Value, axis: int) -> Later:
        if value not in self._sequences:
            self._axes.setdefault(value, axis)
        return lambda: self.stacks[value].along(axis)

    def total(self, value: Value) -> Later:
        """Its sum over all steps. Where that is a product at each step, it is one large product."""
        if value not in self._totals:
            self._totals[value] = functools.cache(self._new_total(value))
        return self._totals[value]

    def check(self, operations: Iterable[Operation]) -> None:
        """Make their checks after the scan, for all steps at once. No op relies on a check."""
        for check in (operation for operation in operations if operation.op is REQUIRE):
            failures, *evidence = check.inputs
            if self.varying.isdisjoint(evidence):
                parts = [self._before(x) for x in evidence]
            else:
                parts = [self.stack(x, 0) for x in evidence]
            parts.insert(0, (self.total if failures in self.varying else self._before)(failures))
            self._checks.append(lambda x=check, ys=parts: _applied(x, [y() for y in ys])[0])  # type: ignore[misc]

    def apply(self, length: Dim, reverse: bool) -> dict[Value, Tensor]:
        """Returns the last version of each carry."""
        outputs = [*(following for _, following in self._carries.values()), *self._axes]
        repeated = [x for x in self._operations if x.outputs[0] in self.varying or _is_number(x)]
        work = leading_to(outputs, repeated)
        made = {value for operation in work for value in operation.outputs}
        read = dict.fromkeys([*(x for operation in work for x in operation.inputs), *outputs])
        sequences = {x: self._sequences[x] for x in read if x in self._sequences and x not in made}
        captured = [x for x in read if x not in self.varying and x not in made]
        results = apply_all(
            SCAN,
            *(first for first, _ in self._carries.values()),
            *(stack.tensor for stack in sequences.values()),
            *map(self._hoisted, captured),
            body=Body([*self._carries, *sequences, *captured], work, outputs),
            carries=len(self._carries),
            length=length,
            input_axes=tuple(stack.axis for stack in sequences.values()),
            output_axes=tuple(self._axes.values()),
            reverse=reverse,
        )
        stacks = map(Stack, results[len(self._carries) :], self._axes.values())
        self.stacks.update(zip(self._axes, stacks, strict=True))
        for check in self._checks:
            check()
        return dict(zip(self._carries, results, strict=False))

    def _before(self, value: Value) -> Later:
        return functools.partial(self._hoisted, value)

    def _hoisted(self, value: Value) -> Tensor:
        for operation in () if value in self._outside else leading_to([value], self._operations):
            if operation.outputs[0] not in self._outside:
                results = _applied(operation, [self._outside[x] for x in operation.inputs])
                self._outside.update(zip(operation.outputs, results, strict=True))
        return self._outside[value]

    def _new_total(self, value: Value) -> Later:
        producer = self.producers.get(value)
        if producer and (cut := self._summing_cut(producer)):
            pairs = zip(producer.inputs, cut.inputs, strict=True)
            parts = [self._before(x) if at is None else self._joined(x, at) for x, at in pairs]
        elif (
            producer
            and (terms := self._linear_inputs(producer))
            and (not producer.op.folds or self._comes_from_product(value))  # else it is smaller
        ):
            inputs = enumerate(producer.inputs)
            parts = [self.total(x) if i in terms else self._before(x) for i, x in inputs]
        else:
            steps = self.stack(value, 0)
            return lambda: sum(steps(), 0, value.dtype)
        return lambda: _applied(producer, [part() for part in parts])[0]

    def _summing_cut(self, operation: Operation) -> Cut | None:
        """If the results of its pieces add up, then the steps can be the pieces of one call."""
        op, inputs = operation.op, operation.inputs
        if op.several or op.folds or not op.cuts or operation.output not in self.varying:
            return None
        for cut in op.cuts(operation.output, *inputs, **operation.attrs):
            pairs = list(zip(inputs, cut.inputs, strict=True))
            sizes = SizeDict((x.shape[axis], x) for x, axis in pairs if axis is not None)
            if (
                cut.output == PARTIAL
                and not cut.by_sample
                and (len(sizes) == 1 or op in PRODUCTS)  # whose two symbols must be equal
                and not any(x in self.varying and axis is None for x, axis in pairs)
            ):
                return cut
        return None

    def _linear_inputs(self, operation: Operation) -> Sequence[int]:
        """Those in which it is linear, if no other varies. Then it can wait for their sums."""
        op, linear = operation.op, operation.op.linear
        varying = [position for position, x in enumerate(operation.inputs) if x in self.varying]
        if op.several or not varying:
            return ()
        if linear is Linear.JOINTLY or op in (BROADCAST_TO, CAST, COPY, UNSLICE):
            return range(len(operation.inputs))
        if op is WHERE and 0 not in varying:
            return 1, 2
        is_alone = len(varying) == 1 and linear is Linear.IN_EACH
        return varying if is_alone or (linear and varying == [0]) else ()

    def _comes_from_product(self, value: Value) -> bool:
        waiting, seen = [value], {value}
        while waiting:
            if producer := self.producers.get(waiting.pop()):
                if self._summing_cut(producer):
                    return True
                waiting += {producer.inputs[i] for i in self._linear_inputs(producer)} - seen
                seen.update(waiting)
        return False

    def _joined(self, value: Value, axis: int) -> Later:
        """All steps on one axis. Time is innermost, so that each shard keeps its own rows."""
        producer = self.producers.get(value)
        if producer and producer.op is TRANSPOSE:
            source = self._joined(producer.inputs[0], producer.attrs["perm"][axis])
            return lambda: apply(TRANSPOSE, source(), **producer.attrs)
        steps = self.stack(value, axis + 1)

        def merged() -> Tensor:
            stack = steps()
            size = stack.dims[axis] * stack.dims[axis + 1]
            return reshape_exactly(stack, with_dim(value.shape, axis, size))

        return merged


def _is_number(operation: Operation) -> bool:
    return operation.op is CONSTANT and not operation.output.shape


def _applied(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    with attributed_to(operation.source, provenance.sequence_number):
        return apply_all(operation.op, *inputs, **operation.attrs)
