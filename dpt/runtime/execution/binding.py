"""Binds a plan to state and memory, which makes it a flat list of calls, and runs those."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dpt.backends.base import Call, Frame, Resizable, Summed, Task
from dpt.ir.dims import is_bound, substitute
from dpt.ir.evaluator import Handler
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import ALL_GATHER, ALL_REDUCE, CONSTANT, FEED, FETCH, LOAD, STORE
from dpt.ops.checks import REQUIRE
from dpt.runtime.execution.interpreter import KernelEvaluator, confirm_sizes, window_of
from dpt.runtime.execution.plan import Plan
from dpt.runtime.execution.shares import own_elements, own_share
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.shared_state import Host, SharedTensor, Update
from dpt.tensor.device import HOST, Array, Device
from dpt.tensor.storage import Storage, all_changed

_scratch: Callable[[Device], Workspace] = functools.cache(Workspace)
_is_running = False


@dataclass(eq=False)
class Executable:
    """A plan, the state that it works on, and its binding until a workspace has to grow."""

    plan: Plan
    state: Mapping[str, Storage | SharedTensor]
    bucket_memory: Workspace
    host: Host | None = None
    common_memory: Workspace | None = None
    """These two are for a plan with shared state."""
    binding: "Binding | None" = None

    def evict(self) -> None:
        self.binding = None


def scratch_of(device: Device) -> Workspace:
    return _scratch(device)


def bind(
    executable: Executable,
    link: Callable[..., Sequence[Call]] | None = None,
    kind: Callable[..., "Binding"] | None = None,
) -> "Binding":
    """All workers must call this together, since shared memory may have to grow."""
    plan, backend = executable.plan, executable.plan.backend
    with backend.device.working():
        scratch = _scratch(backend.device).reserve(plan.memory.scratch_bytes, executable)
        slots = plan.buckets.reserve(executable.bucket_memory, plan.memory.bucket_bytes, executable)
        common = executable.common_memory
        common_scratch = common.reserve(plan.memory.common_bytes, executable) if common else None
        parts = plan, executable.state, scratch, slots, executable.host, common_scratch
        binding = (kind or Binding)(*parts)
        with binding.threads or contextlib.nullcontext():  # a kernel may plan for its threads
            calls = binding.prepare_calls()
        binding.linked = link(calls, backend) if link else backend.link([x for _, x in calls])
    executable.binding = binding
    return binding


def run(binding: "Binding", feeds: Mapping[str, Feed]) -> list[Array]:
    """Copy this worker's rows in, make the calls, and copy the results out."""
    global _is_running
    if _is_running:
        raise RuntimeError(
            "A custom op cannot run a step or a predictor, which would overwrite the memory of "
            "the step around it. Call the model's layers in the op, or run it before the step."
        )
    try:
        _is_running = True
        if binding.device is HOST and binding.threads is None:  # idle contexts cost a small step
            return binding.run(feeds)
        with binding.device.working(), binding.threads or contextlib.nullcontext():
            return binding.run(feeds)
    finally:
        _is_running = False


class Binding(KernelEvaluator):
    """Evaluates a plan once on real arrays, which work out every view's strides, noting its calls.

    An operation on sizes that only the run finds is prepared each time that it is reached.
    """

    linked: Sequence[Callable[[], object]]

    def __init__(
        self,
        plan: Plan,
        state: Mapping[str, Storage | SharedTensor],
        scratch: Array,
        slots: Array,
        host: Host | None,
        common: Array,
    ) -> None:
        super().__init__(plan.backend.device, plan.assumptions)
        self._calls: list[tuple[Operation, Call]] = []
        self.threads = blas_threads(plan.threads) if plan.threads else None
        self._backend, self._memory, self._buckets = plan.backend, plan.memory, plan.buckets
        self._program, self._state, self._scratch, self._slots = plan.program, state, scratch, slots
        self.host, self._common = host, common
        self._shared, self._division = plan.shared_state, plan.division
        self._feeds = [x for x in plan.program.of(FEED) if not x.output.is_dynamic]
        self._windows = [(x, x.attrs["name"], window_of(x)) for x in self._feeds]
        self._dynamic_feeds = [x for x in plan.program.of(FEED) if x.output.is_dynamic]
        written = [state[store.attrs["name"]] for store in plan.program.of(STORE)]
        self._written = [x for x in written if isinstance(x, Storage)]
        shared = [x for x in written if isinstance(x, SharedTensor)]
        self._update = Update(host, shared, plan.backend) if host and plan.division else None
        self._in_flight: list[tuple[Operation, list[Call]]] = []
        """All-reduces that have been started, each with the calls that wait for it."""

    @functools.cached_property
    def _last_reads(self) -> Mapping[Operation, list[Value]]:
        """Of dynamic values, whose memory is then given back."""
        return Program(x for x in self._program if x.is_dynamic).last_reads()

    def prepare_calls(self) -> list[tuple[Operation, Call]]:
        handlers = {FEED: self._memory_for, LOAD: self._memory_for, ALL_REDUCE: self._all_reduce}
        self.walk((x for x in self._program if x.op not in (FETCH, STORE)), handlers)
        self._finish()
        return self._calls

    def evaluate(self, operation: Operation, handler: Handler | None) -> None:
        self._synchronize(operation)
        super().evaluate(operation, handler)

    def _synchronize(self, operation: Operation) -> None:
        """Add the waits and barriers that come before it."""
        if self._in_flight:
            self._await_totals(operation)
        if self._update and self._division:
            if operation is self._division.opening:
                self._add(operation, self._update.opening())
            elif operation in self._division.barriers:
                self._add(operation, [self._update.barrier()])

    def apply(self, operation: Operation, inputs: list[Array]) -> Sequence[Array]:
        if operation.op is CONSTANT:
            return [self.device.upload(np.asarray(operation.attrs["value"], order="C"))]
        if operation.is_view:
            return [self._view_of(operation, inputs[0])]
        outputs = self._memory_for(operation, inputs)
        if operation.is_dynamic:
            self._add(operation, [self._dynamic_call(operation, inputs, outputs)])
        else:
            self._add(operation, self._prepare(operation, inputs, outputs))
        return outputs

    def _add(self, operation: Operation, calls: Iterable[Call]) -> None:
        self._calls += zip(itertools.repeat(operation), calls)

    def _prepare(
        self, operation: Operation, inputs: list[Array], outputs: list[Array]
    ) -> list[Call]:
        if operation.op is REQUIRE:
            return self._backend.check(operation, inputs)
        if operation.op is ALL_GATHER:
            return self._backend.all_gather(operation, inputs, outputs[0])
        task = self._own_task(operation, inputs, outputs)
        return [self._backend.prepare(task)] if task else []

    def _own_task(
        self, operation: Operation, inputs: list[Array], outputs: list[Array]
    ) -> Task | None:
        is_update = operation in self._memory.updates
        task = Task(operation, self.attrs(operation), inputs, outputs, is_update)
        if self.host and self._division and (share := self._division.shares.get(operation)):
            return own_share(task, share, self.host)
        return task

    def _dynamic_call(
        self, operation: Operation, inputs: list[Array], outputs: list[Array]
    ) -> Call:
        prepare_and_run = functools.partial(self._run_dynamic, operation)
        if operation.op is REQUIRE:
            return self._backend.unless_zero(inputs[0], prepare_and_run)
        # Any other share is cut from the arrays themselves.
        is_cut = self._division and operation in self._division.shares
        if is_cut and "merging" not in operation.attrs:
            return prepare_and_run
        task = self._own_task(operation, inputs, outputs)
        ended = [value for value in self._last_reads[operation] if value.is_dynamic]
        frame = Frame(self.values, self.sizes, ended)
        if kernel := task and self._backend.prepare_resizable(task, self.sizes):
            return self._resizing(operation, kernel, frame)
        return (task and self._backend.prepare_staged(task, frame)) or prepare_and_run

    def _resizing(self, operation: Operation, kernel: Resizable, frame: Frame) -> Call:
        (values, sizes, ended), empty = frame, self._backend.empty
        operands = *operation.inputs, *operation.outputs
        made = [value for value in operation.outputs if value.is_dynamic]

        def run() -> None:
            for value in made:
                values[value] = empty(substitute(value.shape, sizes), value.dtype)
            kernel(list(map(values.__getitem__, operands)))
            for value in ended:
                values[value] = None

        return run

    def _writes_state(self, operation: Operation) -> bool:
        return not self._memory.state.keys().isdisjoint(operation.outputs)

    def _memory_for(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        return [None if x.is_dynamic else self._memory_of(x) for x in operation.outputs]

    def _memory_of(self, value: Value) -> Array:
        memory = self._memory
        if value in memory.state:
            return self._state[memory.state[value]].buffer(self.device)
        if value in memory.bucketed:
            piece, offset = memory.bucketed[value]
            return _view(self._buckets.own(self._slots)[piece], offset, value)
        if value in memory.common:
            return _view(self._common, memory.common[value], value)
        return _view(self._scratch, memory.scratch[value], value)

    def _view_of(self, operation: Operation, source: Array) -> Array:
        if isinstance(source, Summed):
            return source._replace(first=self._view_of(operation, source.first))
        if self.device is HOST and operation.op.kernel:  # the short way, for a view cannot fail
            return np.asarray(operation.op.kernel(np, source, **operation.attrs))
        return super().apply(operation, [source])[0]

    def _all_reduce(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        span, dtype = self._memory.buckets[operation], operation.outputs[0].dtype
        if (offset := self._memory.streamed.get(operation)) is not None:
            total = self._common[offset : offset + span.stop - span.start].view(dtype)
            self._add(operation, self._buckets.stream(self._slots, span, total))
        else:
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

    def _finish(self) -> None:
        """Copy in the new state that could not be computed in place, and find the results."""
        self._await_totals(None)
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

        self._fill = self._backend.feeder([arrays[feed.output] for feed in self._feeds])
        self.results = list(map(secured, self._program.of(FETCH)))
        sources = {name: arrays[secured(store)] for name, store in stores.items()}
        if self._update:
            self._finish_shared_update(self._update, stores, sources)
            return
        for name, source in sources.items():
            target = self._state[name].buffer(self.device)
            self._add(stores[name], [copy(source, target, writes_state=True)])

    def _finish_shared_update(
        self, update: Update, stores: dict[str, Operation], sources: dict[str, Array]
    ) -> None:
        """No worker leaves before the state is whole, so that eager code may read it."""
        assert self.host and self._division
        memory, last = self._memory, self._program.of(STORE)[-1]
        owners = [memory.owners[store.inputs[0]] for store in stores.values()]
        reads_shared = any(
            x in memory.common or memory.state.get(x) in self._shared for x in owners
        )
        if self._division.opening is None:
            self._add(last, update.opening())
        elif reads_shared or not self._shared.isdisjoint(stores):
            self._add(last, [update.barrier()])
        for name, source in sources.items():
            target = self._state[name].buffer(self.device)
            if name in self._shared:
                source, target = own_elements([source, target], target.shape, self.host)
            self._add(stores[name], [self._backend.copy(source, target, writes_state=True)])
        self._add(last, update.closing())

    # At run time.

    def run(self, feeds: Mapping[str, Feed]) -> list[Array]:
        self.load(feeds)
        self.make_calls()
        return self.fetch()

    def load(self, feeds: Mapping[str, Feed]) -> None:
        if self.assumptions:
            confirm_sizes(self.assumptions, feeds)
        self.sizes.clear()
        sources = []
        for feed, name, window in self._windows:
            given = feeds[name]
            sources.append(
                given[window] if type(given) is np.ndarray else self.rows_of(feed, feeds)
            )
        self._fill(sources)
        for feed in self._dynamic_feeds:
            rows = np.asarray(self.rows_of(feed, feeds), feed.output.dtype, order="C")
            self.values[feed.output] = self.device.upload(rows)

    def make_calls(self) -> None:
        all_changed(self._written)
        if self._update:
            self._update.run(self.linked)
        else:
            for call in self.linked:
                call()
        all_changed(self._written)  # a Python op or a signal handler may have read the old values

    def fetch(self) -> list[Array]:
        return [self.values[value].copy() for value in self.results]

    def _run_dynamic(self, operation: Operation) -> None:
        super().evaluate(operation, self._make_call)
        for value in self._last_reads[operation]:
            if value.is_dynamic:
                self.values[value] = None

    def _make_call(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        backend, outputs = self._backend, operation.outputs
        shapes = {x: substitute(x.shape, self.sizes) for x in outputs if x.is_dynamic}
        # Planned memory will be reused, so only a value with memory of its own may be viewed.
        is_free_view = operation.op.view and shapes and operation.inputs[0].is_dynamic
        if is_free_view or not is_bound(tuple(shapes.values())):
            dtypes = [x.dtype for x in outputs]
            arrays = backend.evaluate(operation.op, inputs, self.attrs(operation), dtypes)
            for i, value in enumerate(outputs):
                if not value.is_dynamic:
                    self.values[value][...], arrays[i] = arrays[i], self.values[value]
            return arrays
        fresh = {x: backend.empty(shape, x.dtype) for x, shape in shapes.items()}
        arrays = [fresh.get(x, self.values[x]) for x in outputs]
        for call in self._prepare(operation, inputs, arrays):
            backend.make(call)
        return arrays


def _view(memory: Array, offset: int, value: Value) -> Array:
    if type(memory) is np.ndarray:
        return np.ndarray(value.sizes, value.dtype, memory, offset)
    return memory[offset : offset + value.nbytes].view(value.dtype).reshape(value.sizes)
