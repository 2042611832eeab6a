"""Compiled functions that run in this process alone, and so count as eager code."""

import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from collectives.group import LoneGroup
from dpt.ir.structural import STORE
from dpt.runtime.driver import find_trace, one_step_at_a_time
from dpt.runtime.execution.binding import Binding, Executable, bind, run
from dpt.runtime.execution.plan import compile_step
from dpt.runtime.execution.workspace import Workspace
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments, Usage
from dpt.runtime.tracing.cache import TraceCache
from dpt.tensor.device import Device
from dpt.tensor.mode import current_device, mode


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
            results = run(plan.ready(), feeds)
        return traced.recording.deliver(results, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class _Plan:
    def __init__(self, step: Step, device: Device) -> None:
        # Bitwise mode has no shards to cut here, but its results must not depend on the threads.
        options = replace(step.options, bitwise_shards=None, num_threads=step.options.threads or 0)
        plan = compile_step(replace(step, options=options), LoneGroup(), device)
        self._executable = Executable(plan, step.state, Workspace(device))
        self._device, self._state = device, list(step.state.values())
        self._written = [step.state[store.attrs["name"]] for store in step.program.of(STORE)]

    def ready(self) -> Binding:
        for storage in self._state:
            storage.gathered().settle(self._device)
        for storage in self._written:  # as after an eager write, the next step takes rank 0's
            storage.count_write()
        return self._executable.binding or bind(self._executable)
