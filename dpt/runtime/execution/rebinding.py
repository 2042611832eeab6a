"""Binds a resized plan, taking over the calls that a sibling prepared for the same memory."""

import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from dpt.backends.base import Call, Summed
from dpt.ir.evaluator import Evaluator, Handler
from dpt.ir.op import Op
from dpt.ir.program import Operation, Value
from dpt.ir.structural import ALL_REDUCE, CONSTANT
from dpt.runtime.collection import pausing_collection
from dpt.runtime.execution import binding
from dpt.runtime.execution.binding import Binding, Executable, scratch_of
from dpt.runtime.execution.plan import PlanTemplate
from dpt.tensor.device import HOST, Array

_latest: MutableMapping[PlanTemplate, Executable] = weakref.WeakValueDictionary()
"""For each template, the last of its plans that was bound."""


@pausing_collection()
def bind(executable: Executable, link: Callable[..., Sequence[Call]] | None = None) -> Binding:
    """As `binding.bind`, for any plan."""
    if (template := executable.plan.template) is None:
        return binding.bind(executable, link)
    bound = binding.bind(executable, link, lambda *parts: _Rebinding(template, *parts))
    _latest[template] = executable
    return bound


def needs_nothing_new(executable: Executable) -> bool:
    """Whether a sibling is bound to the same state, and to all the memory that this one needs."""
    plan, common = executable.plan, executable.common_memory
    sibling = _latest.get(plan.template) if plan.template else None
    return (
        sibling is not None
        and sibling.binding is not None
        and sibling.state is executable.state
        and plan.memory.scratch_bytes <= scratch_of(HOST).nbytes
        and plan.buckets.fit(executable.bucket_memory, plan.memory.bucket_bytes)
        and plan.memory.common_bytes <= (common.nbytes if common else 0)
    )


class _Rebinding(Binding):
    """An operation that both plans have is prepared again only if an operand of it has moved."""

    def __init__(self, template: PlanTemplate, *parts: Any) -> None:
        super().__init__(*parts)
        self._template = template
        self._prepared: dict[Operation, Sequence[tuple[Operation, Call]]] = {}

    def walk(self, operations: Iterable[Operation], handlers: Mapping[Op, Handler]) -> None:
        earlier, moved = self._take_over()
        if earlier:
            operations = map(self._program.operations.__getitem__, self._template.work)
        for operation in operations:
            calls = earlier.get(operation)
            self._synchronize(operation)
            if (
                calls is not None
                and moved.isdisjoint(operation.inputs)
                and moved.isdisjoint(operation.outputs)
            ):
                self._prepared[operation] = calls
                self._calls += calls
            else:
                moved.update(self._prepare_anew(operation, handlers.get(operation.op)))

    def _prepare_anew(self, operation: Operation, handler: Handler | None) -> Iterable[Value]:
        """Returns the outputs that have moved, of those that the memory plan does not place."""
        start, outputs = len(self._calls), operation.outputs
        if operation.op is ALL_REDUCE:
            before = list(map(self.values.get, outputs))
            Evaluator.evaluate(self, operation, handler)
            pairs = zip(outputs, before, strict=True)
            return [x for x, old in pairs if old is None or _place(old) != _place(self.values[x])]
        Evaluator.evaluate(self, operation, handler)
        if not operation.is_dynamic:  # whose calls belong to one binding
            self._prepared[operation] = self._calls[start:] or ()
        return outputs if operation.op.view or operation.op is CONSTANT else ()

    def _take_over(self) -> tuple[Mapping[Operation, Sequence[Any]], set[Value]]:
        """Start from the sibling's arrays. Returns its calls, and the values that have moved."""
        executable = _latest.get(self._template)
        sibling = executable.binding if executable else None
        if not (isinstance(sibling, _Rebinding) and self._has_memory_of(sibling)):
            return {}, set()
        own, other, arrays = self._memory, sibling._memory, sibling.values
        self.values.update({x: arrays[x] for x in own.owners if x in arrays})
        moved = {x for x, _ in own.scratch.items() - other.scratch.items()}
        moved.update(x for x, _ in own.common.items() - other.common.items())
        are_slots_same = _place(self._slots) == _place(sibling._slots)
        kept = other.bucketed.items() if are_slots_same else ()
        moved.update(x for x, _ in own.bucketed.items() - kept)
        earlier, sibling._prepared = sibling._prepared, {}  # only the latest is ever asked
        return earlier, moved

    def _has_memory_of(self, sibling: "_Rebinding") -> bool:
        """A workspace that grows unbinds all its plans, but state may move by itself."""
        arrays, state = sibling.values, self._state
        return all(
            arrays.get(value) is state[name].buffer(HOST)
            for value, name in self._memory.state.items()
        ) and _place(self._scratch) == _place(sibling._scratch)


def _place(array: Array) -> tuple[Any, ...]:
    """All that a call knows of an operand, but for its shape and type."""
    if isinstance(array, Summed):
        return _place(array.first), array.count, array.stride
    return array.ctypes.data, array.strides
