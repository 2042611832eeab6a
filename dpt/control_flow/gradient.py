"""The gradient of a scan: another scan, which runs the body's gradient the other way in time.

The forward scan stacks every value that a gradient rule might read. In a program, the stacks that
none does read are pruned.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from dpt.autodiff.reverse import Vertex, backpropagate
from dpt.control_flow.builder import Later, ScanBuilder, Stack
from dpt.control_flow.recorder import BodyRecorder
from dpt.ir.dims import Dim
from dpt.ir.op import Op, Type
from dpt.ir.program import Value
from dpt.ops.casting import clone
from dpt.ops.creation import zeros_like
from dpt.ops.embedding import RowGradient
from dpt.ops.shortcuts import with_gradients
from dpt.tensor.dispatch import link, operand_of
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Node, Tensor


class Tape:
    """How a body computed its outputs, cut off from the graph around it."""

    def __init__(self, recorder: BodyRecorder, outputs: Iterable[Vertex | None]) -> None:
        self.saved: dict[Value, None] = {}
        self.outside: dict[Vertex, Tensor] = {}
        """Each vertex from outside that it reached, and the leaf that now stands in its place."""
        for node in _reached(outputs, recorder):
            if not isinstance(node, Node) or node.saved is None:
                continue
            self.saved |= dict.fromkeys(node.saved)
            parents = list(node.parents)
            for position, value in enumerate(node.saved[-len(parents) :]):
                parent = parents[position] if value in recorder.captured else None
                if parent is not None and not _is_inside(parent, recorder):
                    parents[position] = self.outside.setdefault(parent, leaf(value))
            node.parents = tuple(parents)

    def residuals(self, builder: ScanBuilder) -> list[Value]:
        """What to stack for the gradient. A view is taken again from what it is a view of."""

        def owner(value: Value) -> Value:
            producer = builder.producers.get(value)
            return owner(producer.inputs[0]) if producer and producer.op.view else value

        return list(dict.fromkeys(owner(x) for x in self.saved if x in builder.varying))


def leaf(value: Value) -> Tensor:
    tensor = Tensor(value)
    tensor._stop_gradient = False
    return tensor


def _is_inside(vertex: Vertex, recorder: BodyRecorder) -> bool:
    if isinstance(vertex, Tensor):
        return recorder.owns(vertex)
    result = vertex.saved and vertex.saved[0]
    return isinstance(result, Value) and result in recorder.values


def _reached(roots: Iterable[Vertex | None], recorder: BodyRecorder) -> dict[Vertex, None]:
    found: dict[Vertex, None] = {}
    waiting = list(roots)
    while waiting:
        vertex = waiting.pop()
        if vertex is not None and vertex not in found and _is_inside(vertex, recorder):
            found[vertex] = None
            waiting += vertex.parents if isinstance(vertex, Node) else ()
    return found


@dataclass
class Pullback:
    """All that a scan's gradient needs, but for arrays, which its Node holds and frees."""

    recorder: BodyRecorder
    length: Dim
    reverse: bool
    outputs: list[tuple[Tensor, int | None]]
    """The body's, each with its axis of time. The carries come first, and have None."""
    inputs: list[tuple[Tensor, int | None]]
    """The leaves that stand for those carries, then for sequences, and then for other tensors."""
    carries: int

    def attach(
        self,
        results: Sequence[Tensor],
        sources: Sequence[tuple[Tensor, Vertex | None]],
        stacks: Mapping[Value, Stack],
        captured: Mapping[Value, Tensor],
    ) -> None:
        """Link the results of `outputs` to the `sources` of `inputs`."""
        self._axes = {value: stack.axis for value, stack in stacks.items()}
        self._captured = list(captured)
        self._forward = list(self.recorder.program)
        kept = [*(stack.tensor for stack in stacks.values()), *captured.values()]
        tensors, outer = [*results, *(x for x, _ in sources), *kept], mode.recorder
        saved = tuple(map(operand_of, tensors))
        parents = (*(vertex for _, vertex in sources), *[None] * len(kept))
        recorded = outer.program.operations[-1] if outer else None
        link(results, Node(_SCAN, {"pullback": self}, saved, parents, recorded))

    def __call__(
        self, gs: Sequence[Tensor | None], results: Sequence[Tensor], *inputs: Tensor
    ) -> list[Tensor | None]:
        with mode.using(grad_enabled=False):
            gradients = self._gradients(gs, results, inputs)
        if mode.grad_enabled:
            causes = [*(g for g in gs if g is not None), *inputs]
            with mode.using(grad_enabled=False):
                gradients = [None if g is None else clone(g) for g in gradients]
            gradients = [g if g is None else with_gradients(_LAST, g, *causes) for g in gradients]
        return gradients

    def _gradients(
        self, gs: Sequence[Tensor | None], results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        recorder, live = self.recorder, self._live_outputs(gs)
        first, recorder.is_in_gradient = len(recorder.program.operations), True
        with mode.using(recorder=recorder):
            outputs = [self.outputs[i][0] for i in live]
            feeds = [recorder.feed("gradient", Type(y.dims, y.dtype)) for y in outputs]
            wanted = {x for x, _ in self.inputs}.__contains__
            found = backpropagate(outputs, list(map(Tensor, feeds)), wanted, retain_graph=True)
            seeds = dict(zip(live, feeds, strict=True))
            carried = [(i, self.inputs[i][0]) for i in live if i < self.carries]
            following = {
                i: recorder.value_of(found[x] if x in found else zeros_like(x)) for i, x in carried
            }
            terms = {x: _terms(gradient, recorder) for x, gradient in found.items()}

        kept = iter(inputs[len(self.inputs) :])
        stacks = {value: Stack(next(kept), axis) for value, axis in self._axes.items()}
        captured = recorder.captured | dict(zip(self._captured, kept, strict=True))
        carries = {}
        for i, seed in seeds.items():
            g = zeros_like(results[i]) if (given := gs[i]) is None else given
            if (axis := self.outputs[i][1]) is None:
                carries[seed] = g, following[i]
            else:
                stacks[seed] = Stack(g, axis)
        backward = recorder.program.operations[first:]
        builder = ScanBuilder([*self._forward, *backward], carries, stacks, captured)
        builder.check(backward)
        promised = {
            i: _promise(builder, terms[x], axis, inputs[i])
            for i, (x, axis) in enumerate(self.inputs)
            if i >= self.carries and x in terms
        }
        firsts = builder.apply(self.length, not self.reverse)
        gradients = {i: firsts[seeds[i]] for i in following} | {i: g() for i, g in promised.items()}
        return [gradients.get(i) for i in range(len(inputs))]

    def _live_outputs(self, gs: Sequence[Tensor | None]) -> list[int]:
        """Those that the loss depends on. Zeros for the others could meet an infinity."""
        live = {position for position, g in enumerate(gs) if g is not None}
        while True:
            reached = _reached((self.outputs[i][0]._origin for i in live), self.recorder)
            more = {i for i in range(self.carries) if self.inputs[i][0] in reached} - live
            if not more:
                return sorted(live)
            live |= more


def _terms(gradient: Tensor, recorder: BodyRecorder) -> Value | list[tuple[Value, Value]]:
    """Its value, or the ids and rows of a sparse gradient."""
    if isinstance(gradient, RowGradient) and gradient.is_sparse:
        return [(recorder.value_of(ids), recorder.value_of(x)) for ids, x in gradient._terms]
    return recorder.value_of(gradient)


def _promise(
    builder: ScanBuilder, terms: Value | list[tuple[Value, Value]], axis: int | None, x: Tensor
) -> Later:
    """The gradient of `x`, which is a sequence if it has an axis of time."""
    if isinstance(terms, Value):
        return builder.total(terms) if axis is None else builder.stack(terms, axis)
    pairs = [[builder.stack(part, min(len(term[0].shape), 1)) for part in term] for term in terms]
    return lambda: RowGradient([(ids(), rows()) for ids, rows in pairs], x)


def _refuse(*arguments: object) -> NoReturn:
    raise NotImplementedError(
        "The gradient of a scan, or of a recurrent layer, has no gradient of its own. For second "
        "derivatives, call the function or the cell in a Python loop."
    )


# Never run: they are the ops of Nodes.
_SCAN = Op("differentiable_scan", several=True, pullback=lambda *given, pullback: pullback(*given))
_LAST = Op("scan_gradient", gradients=lambda position: _refuse)
