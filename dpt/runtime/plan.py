"""One worker's compiled step: a flat list of prepared calls over planned memory."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collectives import Communicator
from dpt.backends.cpu import lowering
from dpt.backends.cpu.calls import Summed
from dpt.compiler.explain import explain
from dpt.compiler.memory import plan_memory
from dpt.compiler.pipeline import Target, passes
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, CONSTANT, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime.buckets import Buckets
from dpt.runtime.feeds import Dealt, Feed
from dpt.runtime.step import Step
from dpt.runtime.workspace import Workspace
from dpt.tensor.storage import Storage

_scratch = Workspace()


@dataclass
class _Binding:
    """A plan's calls and arrays, for as long as the workspaces stay where they are."""

    feeds: list[tuple[str, Any, np.ndarray]] = field(default_factory=list)
    """For each input: its name, the index of this worker's part, and where that goes."""
    results: list[np.ndarray] = field(default_factory=list)
    arrays: dict[Value, Any] = field(default_factory=dict)
    calls: list[lowering.Call] = field(default_factory=list)
    linked: list[Callable[[], object]] = field(default_factory=list)


class Plan:
    def __init__(self, step: Step, comm: Communicator, buckets: Buckets) -> None:
        self._comm, self._buckets, self._state = comm, buckets, step.state
        target = Target(
            comm.rank,
            comm.size,
            step.options.bucket_bytes,
            lowering.has_loops(),
            buckets.are_shared,
        )
        stages = dict(passes(step.program, step.dealt, target))
        self.report = explain(stages["schedule"], comm.size)
        self.program = stages["localize"]
        self.memory = plan_memory(self.program, step.options.reuse_memory)
        self._written = [self._state[store.attrs["name"]] for store in self.program.of(STORE)]
        self._binding: _Binding | None = None
        lowering.build_kernels(self.program)

    def load(self, feeds: Mapping[str, Feed]) -> None:
        """Copy this worker's inputs in. All workers must call it together: memory may grow."""
        if self._binding is None:
            self._binding = _Binder(self, self._comm, self._buckets, self._state).bind(self.program)
        for name, part, target in self._binding.feeds:
            feed = feeds[name]
            target[...] = feed.own if isinstance(feed, Dealt) else feed[part]

    def run(self) -> list[np.ndarray]:
        assert self._binding is not None
        for storage in self._written:
            storage.changed()
        for call in self._binding.linked:
            call()
        return [result.copy() for result in self._binding.results]

    def evict(self) -> None:
        self._binding = None


class _Binder:
    """Walks a plan's program once, on real arrays, so NumPy works out every view's strides."""

    def __init__(
        self, plan: Plan, comm: Communicator, buckets: Buckets, state: Mapping[str, Storage]
    ) -> None:
        self._memory, self._comm, self._buckets, self._state = plan.memory, comm, buckets, state
        self._scratch = _scratch.reserve(plan.memory.scratch_bytes, plan)[0]
        self._slots = buckets.workspace.reserve(plan.memory.bucket_bytes, plan)
        self._binding = _Binding()

    def bind(self, program: Program) -> _Binding:
        binding = self._binding
        for operation in program:
            if operation.op not in (FETCH, STORE):
                inputs = [binding.arrays[value] for value in operation.inputs]
                outputs = self._bind(operation, inputs)
                binding.arrays.update(zip(operation.outputs, outputs, strict=True))
        self._finish(program)
        binding.linked = lowering.link(binding.calls)
        return binding

    def _bind(self, operation: Operation, inputs: list[Any]) -> list[Any]:
        op, calls = operation.op, self._binding.calls
        if op is CONSTANT:
            return [np.asarray(operation.attrs["value"], order="C")]
        if op.view:
            return [op.evaluate(inputs, operation.attrs, operation.output.dtype)]
        if op is ALL_REDUCE:
            return self._bind_all_reduce(operation)
        outputs = [self._memory_of(value) for value in operation.outputs]
        if op is FEED:
            placement = operation.output.placement
            part = placement.span(self._comm.rank) if isinstance(placement, Sharded) else ...
            self._binding.feeds.append((operation.attrs["name"], part, outputs[0]))
        elif op is ALL_GATHER:
            placement = operation.inputs[0].placement
            assert isinstance(placement, Sharded)
            own, whole = (np.moveaxis(x, placement.axis, 0) for x in (*inputs, *outputs))
            calls.append(functools.partial(_all_gather, self._comm, own, whole))
        elif op is REQUIRE:
            calls.append(functools.partial(_require, self._comm, operation, *inputs))
        elif op is not LOAD:
            writes_state = any(value in self._memory.state for value in operation.outputs)
            calls.append(lowering.prepare(operation, inputs, outputs, writes_state))
        return outputs

    def _bind_all_reduce(self, operation: Operation) -> list[np.ndarray | Summed]:
        span = self._memory.buckets[operation]
        calls, total = self._buckets.all_reduce(self._slots, span, operation.outputs[0].dtype)
        self._binding.calls += calls
        flat = total.first if isinstance(total, Summed) else total
        parts = [_view(flat, self._memory.totals[x] - span.start, x) for x in operation.outputs]
        return [total._replace(first=part) if isinstance(total, Summed) else part for part in parts]

    def _memory_of(self, value: Value) -> np.ndarray:
        memory = self._memory
        if value in memory.state:
            return self._state[memory.state[value]].buffer()
        if value in memory.bucketed:
            return _view(self._slots[self._buckets.own_slot], memory.bucketed[value], value)
        return _view(self._scratch, memory.scratch[value], value)

    def _finish(self, program: Program) -> None:
        """Copy in the new state that could not be computed in place, and find the results."""
        binding = self._binding
        stores = [
            (binding.arrays[store.inputs[0]], self._state[store.attrs["name"]].buffer())
            for store in program.of(STORE)
            if self._memory.state.get(store.inputs[0]) != store.attrs["name"]
        ]

        def secured(source: np.ndarray) -> np.ndarray:
            """Out of the way of those copies, if it is old state, as in a swap."""
            if not any(np.may_share_memory(source, target) for _, target in stores):
                return source
            spare = np.empty(source.shape, source.dtype)
            binding.calls.append(lowering.copy_call(source, spare))
            return spare

        binding.results = [secured(binding.arrays[f.inputs[0]]) for f in program.of(FETCH)]
        sources = [secured(source) for source, _ in stores]
        binding.calls += map(lowering.copy_call, sources, [target for _, target in stores])


def _view(memory: np.ndarray, offset: int, value: Value) -> np.ndarray:
    return np.ndarray(value.sizes, value.dtype, memory, offset)


def _all_gather(comm: Communicator, part: np.ndarray, whole: np.ndarray) -> None:
    whole[...] = comm.all_gather(part)


def _require(
    comm: Communicator, check: Operation, failures: np.ndarray, bad: np.ndarray, values: np.ndarray
) -> None:
    if failures:  # on every worker, and all of them should name the same element
        culprits = comm.all_gather(values[bad][:1])
        REQUIRE.evaluate([failures, np.ones_like(culprits, bool), culprits], check.attrs, bad.dtype)
