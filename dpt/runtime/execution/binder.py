"""Turns a plan's operations into prepared calls, on the memory that was planned for them."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dpt.backends.base import Call, Summed, Task
from dpt.ir.evaluator import Handler
from dpt.ir.op import Op
from dpt.ir.program import Operation, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, CONSTANT, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime.execution.kernels import KernelEvaluator
from dpt.runtime.execution.plan import Plan
from dpt.tensor.device import Array
from dpt.tensor.storage import Storage


class Binder(KernelEvaluator):
    """Evaluates a plan once on real arrays, which work out every view's strides, noting its calls.

    An operation on sizes that only the run finds is prepared each time that it is reached.
    """

    def __init__(
        self, plan: Plan, state: Mapping[str, Storage], scratch: Array, slots: Array
    ) -> None:
        handlers: dict[Op, Handler] = {CONSTANT: self._constant, ALL_REDUCE: self._all_reduce}
        handlers |= dict.fromkeys((FEED, LOAD), self._places)
        super().__init__(handlers, plan.backend.device, plan.assumptions)
        self.calls: list[tuple[Operation, Call]] = []
        self._backend, self._memory, self._buckets = plan.backend, plan.memory, plan.buckets
        self._program, self._state, self._scratch, self._slots = plan.program, state, scratch, slots
        self._last_readers = plan.program.last_readers()
        self._in_flight: list[tuple[Operation, list[Call]]] = []
        """All-reduces that have been started, each with the calls that wait for it."""

    def bind_all(self) -> list[Value]:
        """Note every call, and return the values that hold the results."""
        self.walk(x for x in self._program if x.op not in (FETCH, STORE))
        self._await_totals(None)
        return self._finish()

    def evaluate(self, operation: Operation, handler: Handler | None = None) -> None:
        self._await_totals(operation)
        super().evaluate(operation, handler)

    def apply(self, operation: Operation, inputs: list[Array]) -> Sequence[Array]:
        if operation.is_view:
            return [self._view_of(operation, inputs[0])]
        outputs = self._places(operation, inputs)
        if operation.is_dynamic:
            self._add(operation, [functools.partial(self._run_dynamic, operation)])
        else:
            self._add(operation, self._prepare(operation, inputs, outputs))
        return outputs

    def _add(self, operation: Operation, calls: Iterable[Call]) -> None:
        self.calls += [(operation, call) for call in calls]

    def _prepare(
        self, operation: Operation, inputs: list[Array], outputs: list[Array]
    ) -> list[Call]:
        if operation.op is REQUIRE:
            return self._backend.check(operation, inputs)
        if operation.op is ALL_GATHER:
            return self._backend.all_gather(operation, inputs, outputs[0])
        task = Task(
            operation, self.attrs(operation), inputs, outputs, self._writes_state(operation)
        )
        return [self._backend.prepare(task)]

    def _writes_state(self, operation: Operation) -> bool:
        return not self._memory.state.keys().isdisjoint(operation.outputs)

    # Where values lie.

    def _constant(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        return [self.device.upload(np.asarray(operation.attrs["value"], order="C"))]

    def _places(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        return [None if x.is_dynamic else self._memory_of(x) for x in operation.outputs]

    def _memory_of(self, value: Value) -> Array:
        memory = self._memory
        if value in memory.state:
            return self._state[memory.state[value]].buffer(self.device)
        if value in memory.bucketed:
            piece, offset = memory.bucketed[value]
            return _view(self._buckets.own(self._slots)[piece], offset, value)
        return _view(self._scratch, memory.scratch[value], value)

    def _view_of(self, operation: Operation, source: Array) -> Array:
        if isinstance(source, Summed):
            return source._replace(first=self._view_of(operation, source.first))
        return super().apply(operation, [source])[0]

    # All-reduces.

    def _all_reduce(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        span, dtype = self._memory.buckets[operation], operation.outputs[0].dtype
        start, wait, total = self._buckets.all_reduce(self._slots, span, dtype)
        self._add(operation, start)
        self._in_flight.append((operation, wait))
        flat = (total.first if isinstance(total, Summed) else total).view(np.uint8)
        parts = [_view(flat, self._memory.totals[x] - span.start, x) for x in operation.outputs]
        return [total._replace(first=x) for x in parts] if isinstance(total, Summed) else parts

    def _await_totals(self, operation: Operation | None) -> None:
        """Wait for those that it reads. No state is written until all have arrived."""
        needs_all = operation is None or (
            operation.op is not LOAD and self._writes_state(operation)
        )
        inputs = set(operation.inputs if operation else ())
        while any(needs_all or not inputs.isdisjoint(x.outputs) for x, _ in self._in_flight):
            self._add(*self._in_flight.pop(0))

    def _finish(self) -> list[Value]:
        """Copy in the new state that could not be computed in place, and find the results."""
        arrays, copy = self.values, self._backend.copy
        stores = {
            store.attrs["name"]: store
            for store in self._program.of(STORE)
            if self._memory.state.get(store.inputs[0]) != store.attrs["name"]
        }

        def secured(user: Operation) -> Value:
            """Out of the way of those copies, if it is old state, as in a swap."""
            value = user.inputs[0]
            if self._memory.state.get(self._memory.owners[value]) not in stores:
                return value
            spare = value.replace()
            arrays[spare] = self.device.empty(value.sizes, value.dtype)
            self._add(user, [copy(arrays[value], arrays[spare])])
            return spare

        results = list(map(secured, self._program.of(FETCH)))
        sources = {name: arrays[secured(store)] for name, store in stores.items()}
        for name, source in sources.items():
            target = self._state[name].buffer(self.device)
            self._add(stores[name], [copy(source, target, writes_state=True)])
        return results

    # At run time.

    def _run_dynamic(self, operation: Operation) -> None:
        super().evaluate(operation, self._make_call)
        for value in operation.inputs:
            if value.is_dynamic and self._last_readers[value] is operation:
                self.values[value] = None

    def _make_call(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        backend, outputs = self._backend, operation.outputs
        shapes = {x: self.shape_of(x.shape) for x in outputs if x.is_dynamic}
        # Planned memory will be reused, so only a value with memory of its own may be viewed.
        is_free_view = operation.op.view and shapes and operation.inputs[0].is_dynamic
        if is_free_view or None in shapes.values():
            dtypes = [x.dtype for x in outputs]
            results = backend.evaluate(operation.op, inputs, self.attrs(operation), dtypes)
            for value, array in zip(outputs, results, strict=True):
                if not value.is_dynamic:
                    self.values[value][...] = array
            return [
                y if x.is_dynamic else self.values[x] for x, y in zip(outputs, results, strict=True)
            ]
        arrays = [
            backend.empty(shapes[x] or (), x.dtype) if x in shapes else self.values[x]
            for x in outputs
        ]
        for call in self._prepare(operation, inputs, arrays):
            backend.make(call)
        return arrays


def _view(memory: Array, offset: int, value: Value) -> Array:
    return memory[offset : offset + value.nbytes].view(value.dtype).reshape(value.sizes)
