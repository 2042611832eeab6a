"""Ties a worker's program to memory, which turns it into a flat list of prepared calls."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from dpt.backends.base import Backend, Call, Summed, Task
from dpt.compiler.memory import BufferAssignment
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, CONSTANT, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime.debugging import timeline
from dpt.runtime.debugging.timing import timed_calls
from dpt.runtime.execution.buckets import Buckets
from dpt.runtime.execution.sizes import Sizes
from dpt.runtime.feeds import Feed
from dpt.tensor.device import Array
from dpt.tensor.storage import Storage


class Binding:
    """Made by walking the program once on real arrays, which work out every view's strides.

    An operation on sizes that only the run finds is prepared each time that it is reached.
    """

    def __init__(
        self,
        program: Program,
        memory: BufferAssignment,
        scratch: Array,
        slots: Array,
        buckets: Buckets,
        state: Mapping[str, Storage],
        backend: Backend,
        sizes: Sizes,
    ) -> None:
        self._memory, self._scratch, self._slots, self._state = memory, scratch, slots, state
        self._buckets, self._backend, self._device = buckets, backend, backend.device
        self._arrays: dict[Value, Array] = {}
        self._sizes = sizes
        self._calls: list[tuple[Operation, Call]] = []
        self._in_flight: list[tuple[Operation, list[Call]]] = []
        """All-reduces that have been started, each with the calls that wait for it."""
        self._last_readers = {x: operation for operation in program for x in operation.inputs}
        for operation in program:
            if operation.op not in (FETCH, STORE):
                self._await_totals(operation)
                self._bind(operation)
        self._await_totals(None)
        self._finish(program)
        self._feeds = [feed for feed in program.of(FEED) if not feed.output.is_dynamic]
        self._dynamic_feeds = [feed for feed in program.of(FEED) if feed.output.is_dynamic]
        self._fill = backend.feeder([self._arrays[feed.output] for feed in self._feeds])
        if timeline.active:
            self._linked = timed_calls(self._calls, backend)
        else:
            self._linked = backend.link([call for _, call in self._calls])

    def load(self, feeds: Mapping[str, Feed]) -> None:
        sizes = self._sizes
        sizes.clear()
        self._fill([sizes.feed(operation, feeds) for operation in self._feeds])
        for operation in self._dynamic_feeds:
            rows = np.asarray(sizes.feed(operation, feeds), operation.output.dtype, order="C")
            self._arrays[operation.output] = self._device.upload(rows)

    def run(self) -> list[Array]:
        for call in self._linked:
            call()
        return [self._arrays[value].copy() for value in self._results]

    def _await_totals(self, operation: Operation | None) -> None:
        """Wait for those that it reads. No state is written until all have arrived."""
        needs_all = operation is None or (
            operation.op is not LOAD and self._writes_state(operation)
        )
        inputs = set(operation.inputs if operation else ())
        while any(needs_all or not inputs.isdisjoint(x.outputs) for x, _ in self._in_flight):
            self._add(*self._in_flight.pop(0))

    def _add(self, operation: Operation, calls: Iterable[Call]) -> None:
        self._calls += [(operation, call) for call in calls]

    def _writes_state(self, operation: Operation) -> bool:
        return not self._memory.state.keys().isdisjoint(operation.outputs)

    def _bind(self, operation: Operation) -> None:
        op, arrays = operation.op, self._arrays
        if op is CONSTANT:
            constant = np.asarray(operation.attrs["value"], order="C")
            arrays[operation.output] = self._device.upload(constant)
        elif op is ALL_REDUCE:
            self._bind_all_reduce(operation)
        elif operation.is_view:
            arrays[operation.output] = self._view_of(operation, arrays[operation.inputs[0]])
        else:
            arrays |= {x: self._memory_of(x) for x in operation.outputs if not x.is_dynamic}
            if op in (FEED, LOAD):
                return
            if operation.is_dynamic:
                self._add(operation, [functools.partial(self._run_dynamic, operation)])
            else:
                self._add(operation, self._prepare(operation))

    def _prepare(self, operation: Operation) -> list[Call]:
        inputs = [self._arrays[value] for value in operation.inputs]
        outputs = [self._arrays[value] for value in operation.outputs]
        if operation.op is REQUIRE:
            return self._backend.check(operation, inputs)
        if operation.op is ALL_GATHER:
            return self._backend.all_gather(operation, inputs, outputs[0])
        attrs, writes_state = self._sizes.attrs(operation), self._writes_state(operation)
        return [self._backend.prepare(Task(operation, attrs, inputs, outputs, writes_state))]

    def _run_dynamic(self, operation: Operation) -> None:
        arrays, sizes, backend = self._arrays, self._sizes, self._backend
        shapes = {x: sizes.of(x.shape) for x in operation.outputs if x.is_dynamic}
        # Planned memory will be reused, so only a value with memory of its own may be viewed.
        is_free_view = operation.op.view and shapes and operation.inputs[0].is_dynamic
        if is_free_view or None in shapes.values():
            inputs = [arrays[value] for value in operation.inputs]
            for value, array in sizes.evaluate(operation, inputs, backend).items():
                if value.is_dynamic:
                    arrays[value] = array
                else:
                    arrays[value][...] = array
        else:
            arrays |= {x: backend.empty(shape or (), x.dtype) for x, shape in shapes.items()}
            for call in self._prepare(operation):
                backend.make(call)
        for value in operation.inputs:
            if value.is_dynamic and self._last_readers[value] is operation:
                arrays.pop(value, None)

    def _bind_all_reduce(self, operation: Operation) -> None:
        span, dtype = self._memory.buckets[operation], operation.outputs[0].dtype
        start, wait, total = self._buckets.all_reduce(self._slots, span, dtype)
        self._add(operation, start)
        self._in_flight.append((operation, wait))
        flat = total.first if isinstance(total, Summed) else total
        for value in operation.outputs:
            part = _view(flat.view(np.uint8), self._memory.totals[value] - span.start, value)
            self._arrays[value] = total._replace(first=part) if isinstance(total, Summed) else part

    def _memory_of(self, value: Value) -> Array:
        memory = self._memory
        if value in memory.state:
            return self._state[memory.state[value]].buffer(self._device)
        if value in memory.bucketed:
            piece, offset = memory.bucketed[value]
            return _view(self._buckets.own(self._slots)[piece], offset, value)
        return _view(self._scratch, memory.scratch[value], value)

    def _view_of(self, operation: Operation, source: Array) -> Array:
        if isinstance(source, Summed):
            return source._replace(first=self._view_of(operation, source.first))
        return self._sizes.evaluate(operation, [source], self._device)[operation.output]

    def _finish(self, program: Program) -> None:
        """Copy in the new state that could not be computed in place, and find the results."""
        arrays, copy = self._arrays, self._backend.copy
        stores = {
            store.attrs["name"]: store
            for store in program.of(STORE)
            if self._memory.state.get(store.inputs[0]) != store.attrs["name"]
        }

        def secured(user: Operation) -> Value:
            """Out of the way of those copies, if it is old state, as in a swap."""
            value = user.inputs[0]
            if self._memory.state.get(self._memory.owners[value]) not in stores:
                return value
            spare = value.replace()
            arrays[spare] = self._device.empty(value.sizes, value.dtype)
            self._add(user, [copy(arrays[value], arrays[spare])])
            return spare

        self._results = list(map(secured, program.of(FETCH)))
        sources = {name: arrays[secured(store)] for name, store in stores.items()}
        for name, source in sources.items():
            target = self._state[name].buffer(self._device)
            self._add(stores[name], [copy(source, target, writes_state=True)])


def _view(memory: Array, offset: int, value: Value) -> Array:
    return memory[offset : offset + value.nbytes].view(value.dtype).reshape(value.sizes)
