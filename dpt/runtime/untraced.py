"""trace=False: the body runs at every call, and its ops are placed one at a time.

An op runs, on its array kernel, once Python or the end of the step needs it. As in a compiled step,
state is written only after everything else has succeeded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpt.backends import exchange
from dpt.compiler.explain import explain
from dpt.compiler.localize import Localizer, is_replicated
from dpt.compiler.partition import batches_of
from dpt.compiler.partitioner import Partitioner
from dpt.ir.placement import REPLICATED
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, COLLECTIVES, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime.execution.buckets import add_in_order
from dpt.runtime.execution.sizes import Sizes, confirm_sizes
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.step import Step, placements_of
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.recording import Recording
from dpt.runtime.tracing.tracer import Tracer
from dpt.runtime.workers.group import Team
from dpt.tensor.device import Array
from dpt.tensor.tensor import Tensor


def run_untraced(
    function: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    arguments: Arguments,
    options: Options,
    team: Team,
    is_first: bool,
) -> tuple[Any, Callable[[], str]]:
    """The call's result, and a function that explains it."""
    runner = _Runner(team, options, is_first)
    with blas_threads(options.threads):
        recording = Recording(runner, function, call, arguments)
        result = recording.deliver(runner.finish(), arguments)
    done = runner.done
    return result, lambda: explain(done, team.comm.size)


class _Runner(Tracer):
    can_read = True

    def __init__(self, team: Team, options: Options, is_first: bool) -> None:
        super().__init__()
        self.done = Program()
        """The feeds and collectives that have run."""
        self._team, self._comm, self._is_first = team, team.comm, is_first
        self._device = team.device
        self._options, self._assignment = options, options.assignment(team.comm)
        self._localizer = Localizer(self._assignment.own_shards)
        self._partitioner: Partitioner | None = None
        self._placed = 0
        self._pending: list[Operation] = []
        self._arrays: dict[Value, Array] = {}
        self._sizes = Sizes()
        self._compared: set[str] = set()

    def elements_of(self, tensor: Tensor) -> np.ndarray:
        return self._device.download(self._compute([self.value_of(tensor)])[0])

    def finish(self) -> list[Array]:
        stores = {store.attrs["name"]: store.inputs[0] for store in self.program.of(STORE)}
        fetches = [fetch.inputs[0] for fetch in self.program.of(FETCH)]
        self._team.compare_programs(Step.of(self.program, self.state, self.feeds, self._options))
        arrays = self._compute([*stores.values(), *fetches])
        for name, array in zip(stores, arrays, strict=False):
            self._store(name, array.copy())
        return [array.copy() for array in arrays[len(stores) :]]

    def _compute(self, values: Sequence[Value]) -> list[Array]:
        """Run what these need, and the checks so far. What they do not need stays pending."""
        partitioner = self._place_new_operations()
        wholes = [partitioner.whole(value) for value in values]
        self._pending += partitioner.take()
        needed, due = set(wholes), set()
        for operation in reversed(self._pending):
            if operation.op is REQUIRE or not needed.isdisjoint(operation.outputs):
                due.add(operation)
                needed.update(operation.inputs)
        for operation in filter(due.__contains__, self._pending):
            self._run(operation)
        self._pending = [operation for operation in self._pending if operation not in due]
        return [self._arrays[whole] for whole in wholes]

    def _place_new_operations(self) -> Partitioner:
        if self._partitioner is None:
            presplit = {n: self._assignment.refine(p) for n, p in placements_of(self.feeds).items()}
            batches = batches_of(self.program, self._assignment, presplit)
            self._partitioner = Partitioner(Program(), self._assignment, presplit, batches)
        new = self.program.operations[self._placed :]
        confirm_sizes((operation for operation in new if operation.is_dynamic), self.feeds)
        for operation in new:
            if operation.op not in (FETCH, STORE):
                self._partitioner.place(operation)
        self._placed = len(self.program.operations)
        return self._partitioner

    def _run(self, operation: Operation) -> None:
        if operation.op in (FEED, *COLLECTIVES):
            self.done.operations.append(operation)
        if operation.op in (REQUIRE, *COLLECTIVES):
            parts = [self._arrays[x] for x in self._localizer.for_all(operation).inputs]
            self._communicate(operation, parts)
            return
        shards = self._assignment.own_shards
        by_shard = (self._localizer.for_shard(operation, shard) for shard in shards)
        for local in [operation] if is_replicated(operation) else by_shard:
            if local.op in (LOAD, FEED):
                self._arrays[local.output] = self._input(local)
            else:
                inputs = [self._arrays[x] for x in local.inputs]
                self._arrays |= self._sizes.evaluate(local, inputs, self._device)

    def _input(self, operation: Operation) -> Array:
        if operation.op is LOAD:
            return self._load(operation.attrs["name"])
        if (name := operation.attrs["name"]) not in self._compared:
            self._team.compare_feeds([name], self.feeds, fully=self._is_first)
            self._compared.add(name)
        rows = self._device.take(self._sizes.feed(operation, self.feeds))
        return rows.astype(operation.output.dtype, copy=False)

    def _load(self, name: str) -> Array:
        storage = self.state[name]._storage()
        self._team.share({name: storage})
        return storage.on(self._device)

    def _store(self, name: str, array: Array) -> None:
        """All workers computed it alike, so no later step has to send it or fill its buffer."""
        storage = self.state[name]._storage()
        storage.write(array)
        storage.buffer(self._device)
        storage.agreed_by = self._team

    def _communicate(self, operation: Operation, parts: list[Array]) -> None:
        if operation.op is REQUIRE:
            exchange.require(self._comm, operation, parts)
            return
        assert operation.output.placement == REPLICATED
        if operation.op is ALL_GATHER:
            axis = exchange.gathered_from(operation).axis
            self._arrays[operation.output] = exchange.all_gather(self._comm, parts, axis)
            return
        parts = list(map(self._device.download, parts))
        if self._options.is_bitwise:
            whole = np.empty(parts[0].shape, parts[0].dtype)
            add_in_order(self._comm.all_gather(np.stack(parts)), whole)
        else:
            assert operation.op is ALL_REDUCE
            whole = np.array(parts[0], order="C")
            self._comm.all_reduce(whole)
        self._arrays[operation.output] = self._device.upload(whole)
