"""Compiled functions that run in this process alone, and so count as eager code."""

import functools
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from collectives.group import LoneGroup
from dpt.ir.structural import STORE
from dpt.runtime.driver import find_trace, one_step_at_a_time
from dpt.runtime.execution.binding import Executable, run
from dpt.runtime.execution.plan import compile_step
from dpt.runtime.execution.rebinding import bind
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.feeds import Feed
from dpt.runtime.shared_state import SharedTensor
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments, Usage
from dpt.runtime.tracing.cache import TraceCache
from dpt.tensor.device import HOST, Array, Device
from dpt.tensor.mode import current_device, mode
from dpt.tensor.storage import Storage

_ALONE = LoneGroup()


class CompiledFunction:
    """Its plans work on the same buffers as those of steps, so no weight is held twice."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"compile takes a function, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._usage = function, Usage(function)
        self._traces = TraceCache(getattr(self, "__name__", "A compiled function"))
        self._plans: weakref.WeakKeyDictionary[Step, dict[Device, _Plan]]
        self._plans = weakref.WeakKeyDictionary()

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        if mode.recorder:  # it becomes part of the enclosing step or program
            return self._function(*positional, **keywords)
        arguments = Arguments(positional, keywords, self._usage, is_step=False)
        traced = find_trace(self._function, arguments, Options.of(), self._traces)
        feeds, device = traced.feeds(arguments), current_device()
        with one_step_at_a_time:
            plans = self._plans.setdefault(traced.step, {})
            plan = plans.get(device) or plans.setdefault(device, _Plan(traced.step, device))
            results = plan.run(feeds)
        return traced.recording.deliver(results, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class _Plan:
    def __init__(self, step: Step, device: Device) -> None:
        # Bitwise mode has no shards to cut here, but its results must not depend on the threads.
        options = replace(step.options, bitwise_shards=None, num_threads=step.options.threads or 0)
        alone = replace(step, options=options)
        alone.member = step.member
        self._plan = compile_step(alone, _ALONE, device)
        self._device, self._state = device, step.state
        self._written = {step.state[store.attrs["name"]] for store in step.frame.of(STORE)}
        self._executable: Executable | None = None
        self._addresses: list[tuple[Storage | SharedTensor, int]] = []

    def run(self, feeds: Mapping[str, Feed]) -> list[Array]:
        sources = {name: self._source_of(storage) for name, storage in self._state.items()}
        if any(map(_is_passing_copy, sources.values(), self._state.values())):
            self._executable, self._addresses = None, []
            passing = Executable(self._plan, sources, Workspace(self._device))
            try:
                return run(bind(passing), feeds)
            finally:
                passing.evict()
        addresses = [(x, getattr(x, "allocation", 0)) for x in sources.values()]
        if self._executable is None or addresses != self._addresses:
            self._executable = Executable(self._plan, sources, Workspace(self._device))
            self._addresses = addresses
        return run(self._executable.binding or bind(self._executable), feeds)

    def _source_of(self, storage: Storage) -> Storage | SharedTensor:
        """Where the plan finds the value. Only a write takes it out of the workers' layout."""
        storage.gathered()
        if storage in self._written:  # as after an eager write, the next step takes rank 0's
            if storage.sharded_in:
                storage.write(storage.read())
            storage.count_write()
        elif isinstance(shared := storage.shared_in, SharedTensor) and self._device is HOST:
            shared.require_whole()
            return shared
        elif storage.sharded_in or shared:
            storage = Storage(storage.read())
        storage.settle(self._device)
        return storage


def _is_passing_copy(source: Storage | SharedTensor, storage: Storage) -> bool:
    return isinstance(source, Storage) and source is not storage
