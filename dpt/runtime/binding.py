"""Ties a worker's program to memory, which turns it into a flat list of prepared calls."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from collectives import Communicator
from dpt.backends.cpu import lowering
from dpt.backends.cpu.calls import Summed
from dpt.compiler.memory import MemoryPlan
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, CONSTANT, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime import exchange
from dpt.runtime.buckets import Buckets
from dpt.runtime.feeds import Feed
from dpt.runtime.pool import Pool
from dpt.runtime.sizes import Sizes
from dpt.tensor.device import HOST
from dpt.tensor.storage import Storage

_pool = Pool()


class Binding:
    """Made by walking the program once on real arrays, so NumPy works out every view's strides.

    An operation on sizes that only the run finds is prepared each time that it is reached.
    """

    def __init__(
        self,
        program: Program,
        memory: MemoryPlan,
        scratch: np.ndarray,
        slots: np.ndarray,
        buckets: Buckets,
        state: Mapping[str, Storage],
        comm: Communicator,
        is_native: bool,
    ) -> None:
        self._memory, self._scratch, self._slots, self._state = memory, scratch, slots, state
        self._buckets, self._comm, self._is_native = buckets, comm, is_native
        self._arrays: dict[Value, Any] = {}
        self._sizes = Sizes()
        self._feeds: list[tuple[Operation, np.ndarray | None]] = []
        self._calls: list[lowering.Call] = []
        self._last_readers = {x: operation for operation in program for x in operation.inputs}
        for operation in program:
            if operation.op not in (FETCH, STORE):
                self._bind(operation)
        self._finish(program)
        self._linked = lowering.link(self._calls)

    def load(self, feeds: Mapping[str, Feed]) -> None:
        self._sizes.clear()
        for operation, target in self._feeds:
            rows = self._sizes.feed(operation, feeds)
            if target is None:
                self._arrays[operation.output] = np.asarray(rows, operation.output.dtype, order="C")
            else:
                target[...] = rows

    def run(self) -> list[np.ndarray]:
        for call in self._linked:
            call()
        return [self._arrays[value].copy() for value in self._results]

    def _bind(self, operation: Operation) -> None:
        op, arrays = operation.op, self._arrays
        if op is CONSTANT:
            arrays[operation.output] = np.asarray(operation.attrs["value"], order="C")
        elif op is ALL_REDUCE:
            self._bind_all_reduce(operation)
        elif operation.is_view:
            arrays[operation.output] = _view_of(operation, arrays[operation.inputs[0]])
        else:
            arrays |= {x: self._memory_of(x) for x in operation.outputs if not x.is_dynamic}
            if op is FEED:
                self._feeds.append((operation, arrays.get(operation.output)))
            elif operation.is_dynamic:
                self._calls.append(functools.partial(self._run_dynamic, operation))
            elif op is not LOAD:
                self._calls.append(self._prepare(operation))

    def _prepare(self, operation: Operation) -> lowering.Call:
        inputs = [self._arrays[value] for value in operation.inputs]
        outputs = [self._arrays[value] for value in operation.outputs]
        if operation.op is REQUIRE:
            return functools.partial(exchange.require, self._comm, operation, inputs)
        if operation.op is ALL_GATHER:
            comm, placement = self._comm, operation.inputs[0].placement
            return lambda: np.copyto(outputs[0], exchange.all_gather(comm, inputs, placement))
        writes_state = any(value in self._memory.state for value in operation.outputs)
        attrs = self._sizes.attrs(operation)
        return lowering.prepare(operation, attrs, inputs, outputs, writes_state, self._is_native)

    def _run_dynamic(self, operation: Operation) -> None:
        arrays, sizes = self._arrays, self._sizes
        shapes = {x: sizes.of(x.shape) for x in operation.outputs if x.is_dynamic}
        # Planned memory will be reused, so only a value with memory of its own may be viewed.
        is_free_view = operation.op.view and shapes and operation.inputs[0].is_dynamic
        if is_free_view or None in shapes.values():
            inputs = [arrays[value] for value in operation.inputs]
            arrays |= sizes.evaluate(operation, inputs, HOST)
        else:
            arrays |= {x: _pool.empty(shape or (), x.dtype) for x, shape in shapes.items()}
            lowering.make(self._prepare(operation))
        for value in operation.inputs:
            if value.is_dynamic and self._last_readers[value] is operation:
                arrays.pop(value, None)

    def _bind_all_reduce(self, operation: Operation) -> None:
        span = self._memory.buckets[operation]
        calls, total = self._buckets.all_reduce(self._slots, span, operation.outputs[0].dtype)
        self._calls += calls
        flat = total.first if isinstance(total, Summed) else total
        for value in operation.outputs:
            part = _view(flat, self._memory.totals[value] - span.start, value)
            self._arrays[value] = total._replace(first=part) if isinstance(total, Summed) else part

    def _memory_of(self, value: Value) -> np.ndarray:
        memory = self._memory
        if value in memory.state:
            return self._state[memory.state[value]].buffer()
        if value in memory.bucketed:
            piece, offset = memory.bucketed[value]
            return _view(self._buckets.own(self._slots)[piece], offset, value)
        return _view(self._scratch, memory.scratch[value], value)

    def _finish(self, program: Program) -> None:
        """Copy in the new state that could not be computed in place, and find the results."""
        arrays = self._arrays
        stores = [
            (store.inputs[0], self._state[store.attrs["name"]].buffer())
            for store in program.of(STORE)
            if self._memory.state.get(store.inputs[0]) != store.attrs["name"]
        ]
        copy = lowering.copy_call if self._is_native else lowering.array_copy_call

        def secured(value: Value) -> Value:
            """Out of the way of those copies, if it is old state, as in a swap."""
            if value.is_dynamic or not any(
                np.may_share_memory(arrays[value], x) for _, x in stores
            ):
                return value
            spare = value.replace()
            arrays[spare] = np.empty(value.sizes, value.dtype)
            self._calls.append(copy(arrays[value], arrays[spare]))
            return spare

        self._results = [secured(fetch.inputs[0]) for fetch in program.of(FETCH)]
        sources = [arrays[secured(value)] for value, _ in stores]
        self._calls += map(copy, sources, [target for _, target in stores])


def _view(memory: np.ndarray, offset: int, value: Value) -> np.ndarray:
    return np.ndarray(value.sizes, value.dtype, memory, offset)


def _view_of(operation: Operation, source: np.ndarray | Summed) -> np.ndarray | Summed:
    if isinstance(source, Summed):
        return source._replace(first=_view_of(operation, source.first))  # type: ignore[arg-type]
    return operation.op.evaluate([source], operation.attrs, operation.output.dtype)
