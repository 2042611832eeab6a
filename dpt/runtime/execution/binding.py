"""Binds a plan to state and memory, which makes it a flat list of calls, and runs those."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dpt.backends.base import Backend, Call
from dpt.ir.program import Operation, Value
from dpt.ir.structural import FEED, STORE
from dpt.runtime.execution.binder import Binder
from dpt.runtime.execution.kernels import confirm_sizes
from dpt.runtime.execution.plan import Plan
from dpt.runtime.execution.threads import blas_threads
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.tensor.device import Array, Device
from dpt.tensor.storage import Storage

Linker: TypeAlias = Callable[
    [Sequence[tuple[Operation, Call]], Backend], Sequence[Callable[[], Any]]
]

_scratch: Callable[[Device], Workspace] = functools.cache(Workspace)
_is_running = False


@dataclass(eq=False)
class Binding:
    """A plan as prepared calls. It is valid until a workspace that it uses has to grow."""

    binder: Binder
    calls: Sequence[Callable[[], object]]
    feeds: list[Operation]
    dynamic_feeds: list[Operation]
    fill_feeds: Callable[[Sequence[Array]], None]
    results: list[Value]
    written: list[Storage]
    threads: contextlib.AbstractContextManager[None]


@dataclass(eq=False)
class Executable:
    """A plan, the state that it works on, and its binding for as long as that is valid."""

    plan: Plan
    state: Mapping[str, Storage]
    bucket_memory: Workspace
    binding: Binding | None = None

    def evict(self) -> None:
        self.binding = None


def bind(executable: Executable, link: Linker | None = None) -> Binding:
    """All workers must call this together, since shared memory may have to grow."""
    plan, state = executable.plan, executable.state
    backend, feeds = plan.backend, plan.program.of(FEED)
    with backend.device.working():
        scratch = _scratch(backend.device).reserve(plan.memory.scratch_bytes, executable)
        slots = plan.buckets.reserve(executable.bucket_memory, plan.memory.bucket_bytes, executable)
        binder = Binder(plan, state, scratch, slots)
        results = binder.bind_all()
        fixed = [feed for feed in feeds if not feed.output.is_dynamic]
        fill = backend.feeder([binder.values[feed.output] for feed in fixed])
        calls = link(binder.calls, backend) if link else backend.link([x for _, x in binder.calls])
    dynamic = [feed for feed in feeds if feed.output.is_dynamic]
    written = [state[store.attrs["name"]] for store in plan.program.of(STORE)]
    threads = blas_threads(plan.threads) if plan.threads else contextlib.nullcontext()
    executable.binding = Binding(binder, calls, fixed, dynamic, fill, results, written, threads)
    return executable.binding


def run(binding: Binding, feeds: Mapping[str, Feed]) -> list[Array]:
    """Copy this worker's rows in, make the calls, and copy the results out."""
    global _is_running
    if _is_running:
        raise RuntimeError(
            "A custom op cannot run a step or a predictor, which would overwrite the memory of "
            "the step around it. Call the model's layers in the op, or run it before the step."
        )
    binder = binding.binder
    confirm_sizes(binder.assumptions, feeds)
    binder.sizes.clear()
    try:
        _is_running = True
        with binder.device.working(), binding.threads:
            binding.fill_feeds([binder.rows_of(feed, feeds) for feed in binding.feeds])
            for feed in binding.dynamic_feeds:
                rows = np.asarray(binder.rows_of(feed, feeds), feed.output.dtype, order="C")
                binder.values[feed.output] = binder.device.upload(rows)
            for storage in binding.written:
                storage.changed()
            for call in binding.calls:
                call()
            return [binder.values[value].copy() for value in binding.results]
    finally:
        _is_running = False
