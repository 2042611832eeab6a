"""trace=False: the body runs at every call, and its ops are placed one at a time.

An op runs, on its array kernel, once Python or the end of the step needs it. As in a compiled step,
state is written only after everything else has succeeded.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives import cores
from collectives.group import Tag
from collectives.health import recovery
from collectives.health.status_page import STEPS, page
from dpt.backends import exchange
from dpt.compiler.explain import explain
from dpt.compiler.localize import Localizer, is_replicated
from dpt.compiler.partition import batches_of
from dpt.compiler.partitioner import Partitioner
from dpt.compiler.schedule import is_joint
from dpt.distributed import get_world_size
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, COLLECTIVES, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime.debugging.timing import timed_step
from dpt.runtime.driver import one_step_at_a_time, warn_once_if_unsplit
from dpt.runtime.execution.buckets import add_in_order
from dpt.runtime.execution.interpreter import KernelEvaluator, confirm_sizes
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.state import state_store
from dpt.runtime.step import Step, placements_of
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.recording import record
from dpt.runtime.tracing.tracer import Tracer
from dpt.runtime.workers import signals
from dpt.runtime.workers.agreement import agree_on_step, compare_feeds
from dpt.runtime.workers.group import Workers, launched_workers
from dpt.runtime.workers.survivor import Survivor, survivor
from dpt.tensor.device import Array
from dpt.tensor.mode import current_device
from dpt.tensor.tensor import Tensor


def call_untraced(
    function: Callable[..., Any], arguments: Arguments, options: Options, is_first: bool
) -> tuple[Any, Callable[[], str]]:
    """The call's result, and a function that explains it."""
    if is_first and get_world_size() == 1 and (cores.cpu_num() or 1) > 1:
        warnings.warn(
            "CPU_NUM's pool cannot run a trace=False step, so it runs on one worker. Start the "
            "script with dpt-launch.",
            RuntimeWarning,
            stacklevel=4,
        )
    if signals.before_step:
        signals.before_step(None)
    with one_step_at_a_time:
        workers = launched_workers(current_device())
        runner = _Runner(workers, options, is_first)
        with timed_step(workers.group, waits=True), blas_threads(options.threads):
            recording = record(runner, function, arguments)
            result = recording.deliver(runner.finish(), arguments)
        page.words[STEPS] += 1
    warn_once_if_unsplit(function, arguments, recording, workers)
    return result, functools.partial(explain, runner.done, workers.group.size)


class _Runner(Tracer):
    """A tracer that places and evaluates what it has recorded, when elements are wanted."""

    can_read = True

    def __init__(self, workers: Workers, options: Options, is_first: bool) -> None:
        super().__init__()
        self._is_first = is_first
        self._start(workers, options)

    def _start(self, workers: Workers, options: Options) -> None:
        """With nothing placed or computed."""
        self.done = Program()
        """The feeds and collectives that have run."""
        self._workers, self._comm, self._device = workers, workers.group, workers.device
        self._options, self._assignment = options, options.assignment(workers.group)
        self._localizer = Localizer(self._assignment.own_shards)
        self._partitioner: Partitioner | None = None
        self._placed = 0
        self._pending: list[Operation] = []
        self._compared: set[str] = set()
        self._evaluator = KernelEvaluator(workers.device)

    def elements_of(self, tensor: Tensor) -> np.ndarray:
        return self._device.download(self._compute([self.value_of(tensor)])[0])

    def finish(self) -> list[Array]:
        stores = {store.attrs["name"]: store.inputs[0] for store in self.program.of(STORE)}
        fetches = [fetch.inputs[0] for fetch in self.program.of(FETCH)]
        if self._comm.size > 1:  # only now is the program known
            step = Step.of(self.program, self.state, self.feeds, self._options)
            with recovery.dispensable:
                agree_on_step(self._comm, Tag.STEP_END, step, {}, is_new=False, is_stale=False)
        arrays = self._compute([*stores.values(), *fetches])
        for name, array in zip(stores, arrays, strict=False):
            state_store.write_replicated(self._workers, self.state[name]._storage(), array.copy())
        return [array.copy() for array in arrays[len(stores) :]]

    def _compute(self, values: Sequence[Value]) -> list[Array]:
        """A survivor starts again from the record, so the body's Python still runs once."""
        if not recovery.is_alone:
            with recovery.dispensable:
                return self._run_for(values)
        if self._workers is not (alone := survivor()):
            self._start(alone, alone.options_for(self._options))
        return self._run_for(values)

    def _run_for(self, values: Sequence[Value]) -> list[Array]:
        """Run what these need, and the checks so far. What they do not need stays pending."""
        partitioner = self._place_new_operations()
        wholes = [partitioner.whole(value) for value in values]
        self._pending += partitioner.take()
        needed, due = set(wholes), set()
        for operation in reversed(self._pending):
            if operation.op is REQUIRE or not needed.isdisjoint(operation.outputs):
                due.add(operation)
                needed.update(operation.inputs)
        handlers = {FEED: self._feed, LOAD: self._load, REQUIRE: self._require}
        handlers |= {ALL_GATHER: self._all_gather, ALL_REDUCE: self._all_reduce}
        for operation in filter(due.__contains__, self._pending):
            self._evaluator.walk(self._localized(operation), handlers)
        self._pending = [operation for operation in self._pending if operation not in due]
        return [self._evaluator.values[whole] for whole in wholes]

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

    def _localized(self, operation: Operation) -> list[Operation]:
        if operation.op in (FEED, *COLLECTIVES):
            self.done.operations.append(operation)
        if is_joint(operation):
            return [self._localizer.for_all(operation)]
        if is_replicated(operation):
            return [operation]
        return [self._localizer.for_shard(operation, i) for i in self._assignment.own_shards]

    def _feed(self, operation: Operation, parts: list[Array]) -> list[Array]:
        if (name := operation.attrs["name"]) not in self._compared:
            compare_feeds(self._comm, {name: self.feeds[name]}, fully=self._is_first)
            self._compared.add(name)
        feed = self.feeds[name]
        if isinstance(self._workers, Survivor):
            feed = self._workers.readable(feed)
        return [self._evaluator.fed(operation, {name: feed})]

    def _load(self, operation: Operation, parts: list[Array]) -> list[Array]:
        storage = self.state[operation.attrs["name"]]._storage()
        state_store.make_alike(self._workers, storage)
        return [storage.on(self._device)]

    def _require(self, operation: Operation, parts: list[Array]) -> list[Array]:
        exchange.require(self._comm, operation, parts)
        return parts[:1]

    def _all_gather(self, operation: Operation, parts: list[Array]) -> list[Array]:
        return [exchange.all_gather(self._comm, parts, exchange.gathered_from(operation).axis)]

    def _all_reduce(self, operation: Operation, parts: list[Array]) -> list[Array]:
        parts = list(map(self._device.download, parts))
        whole = np.array(parts[0], order="C")
        if self._options.is_ordered:
            add_in_order(self._comm.all_gather(np.stack(parts)), whole)
        else:
            self._comm.all_reduce(whole)
        return [self._device.upload(whole)]
