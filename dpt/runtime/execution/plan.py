"""One worker's compiled step."""

import contextlib
import functools
from collections.abc import Mapping

from collectives.group import ProcessGroup
from dpt.backends.base import backend_for
from dpt.compiler.explain import explain
from dpt.compiler.localize import part_name
from dpt.compiler.memory import plan_memory
from dpt.compiler.pipeline import Target, passes
from dpt.compiler.specialize import size_assumptions
from dpt.ir.dims import with_dim
from dpt.ir.placement import Sharded
from dpt.ir.structural import LOAD, STORE
from dpt.runtime.execution.binding import Binding
from dpt.runtime.execution.buckets import Buckets
from dpt.runtime.execution.sizes import Sizes, confirm_sizes
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.step import Step
from dpt.tensor.device import HOST, Array, Device


@functools.cache
def _scratch(device: Device) -> Workspace:
    return Workspace(device)


class Plan:
    _is_any_running = False

    def __init__(
        self, step: Step, comm: ProcessGroup, bucket_memory: Workspace, device: Device = HOST
    ) -> None:
        options = step.options
        self._device, self.assignment = device, options.assignment(comm)
        backend = self._backend = backend_for(device, comm, options.is_compiled)
        threads = options.threads
        self._threads = blas_threads(threads) if threads else contextlib.nullcontext()
        self._buckets = Buckets(backend, bucket_memory, self.assignment, options.is_bitwise)
        target = Target(
            self.assignment,
            options.bucket_bytes,
            backend.loops,
            self._buckets.sums_on_read,
            options.gradient_dtype,
            backend.rewrite,
        )
        stages = dict(passes(step.program, step.presplit, target, step.sharded_state))
        self.report = explain(stages["schedule"], comm.size)
        self.program = stages["localize"]
        with device.working():
            backend.build(self.program)
        self.memory = plan_memory(self.program, options.reuses_memory, backend.defers_checks)

        self.scattered = {
            load.attrs["name"]: placement
            for load in stages["partition"].of(LOAD)
            if isinstance(placement := load.output.placement, Sharded)
        }
        """The state of which this worker keeps only its shards."""
        self._state = dict(step.state)
        for name, placement in self.scattered.items():
            for shard in self.assignment.own_shards:
                shape = with_dim(step.state[name].shape, placement.axis, placement.split[shard])
                self._state[part_name(name, shard)] = step.state[name].part(
                    (placement, shard), shape
                )
        self._written = [step.state[store.attrs["name"]] for store in step.program.of(STORE)]
        self._assumptions = size_assumptions(step.program)
        self._binding: Binding | None = None

    def load(self, feeds: Mapping[str, Feed]) -> None:
        """Copy this worker's inputs in. All workers must call it together: memory may grow."""
        if Plan._is_any_running:
            raise RuntimeError(
                "A custom op cannot run a step or a predictor, which would overwrite the memory of "
                "the step around it. Call the model's layers in the op, or run it before the step."
            )
        confirm_sizes(self._assumptions, feeds)
        with self._device.working():
            self._binding = self._binding or self._bind()
            self._binding.load(feeds)

    def run(self) -> list[Array]:
        assert self._binding is not None
        for storage in self._written:
            storage.changed()
        try:
            Plan._is_any_running = True
            with self._device.working(), self._threads:
                return self._binding.run()
        finally:
            Plan._is_any_running = False

    def _bind(self) -> Binding:
        scratch = _scratch(self._device).reserve(self.memory.scratch_bytes, self)
        slots = self._buckets.reserve(self.memory.bucket_bytes, self)
        sizes = Sizes(self._assumptions)
        return Binding(
            self.program,
            self.memory,
            scratch,
            slots,
            self._buckets,
            self._state,
            self._backend,
            sizes,
        )

    def evict(self) -> None:
        self._binding = None
