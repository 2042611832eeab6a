"""A traced call: its Step, and when it may be replayed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dpt.compiler.specialize import prune
from dpt.ir.program import Program, Value
from dpt.ir.structural import CONSTANT, STORE
from dpt.runtime.driver import run_step
from dpt.runtime.feeds import full_digest
from dpt.runtime.guards.bytecode import Access
from dpt.runtime.guards.checks import Guards, same
from dpt.runtime.guards.locations import Location
from dpt.runtime.guards.search import find_locations
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.recording import Recording
from dpt.runtime.tracing.tracer import TraceError, Tracer, gradient_feeds, has_sparse_gradient
from dpt.tensor.foreign import as_array
from dpt.tensor.tensor import Tensor


class Trace:
    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[tuple[Any, ...], dict[str, Any]],
        arguments: Arguments,
        options: Options,
    ) -> None:
        self.guards = Guards()
        objects = arguments.objects
        has_self = bool(objects and call[0]) and objects[0] is call[0][0]
        locations = find_locations(function, objects[0] if has_self else None, objects[has_self:])
        before = [location.read() for location in locations]
        tracer = Tracer()
        self._recording = Recording(tracer, function, call, arguments)
        for location, content in zip(locations, before, strict=True):
            self._guard_location(tracer, location, content)
        for (_, field), (tensor, content) in tracer.observed.items():
            self._guard_field(tensor, field, content)

        self._gradient_feeds = tracer.gradient_feeds
        program = prune(tracer.program)
        self._guard_large_arrays(locations, program)
        for item in tracer.foreign_constants:
            read = functools.partial(_summary, item)
            self.guards.add(f"a captured {type(item).__name__}", read, read())
        stored = {tracer.state[store.attrs["name"]] for store in program.of(STORE)}
        self._captured = {x: x in stored for x in tracer.state.values() if not x.persistable}
        """Captured tensors that could be passed as arguments too, and whether each is written."""
        self._written = self._recording.overwritten_arguments
        self._overwrites = bool(self._written) or any(self._captured.values())
        self.step = Step.of(program, tracer.state, tracer.feeds, options)

    def run(self, arguments: Arguments) -> Any:
        if self._overwrites:
            self._require_distinct(arguments)
        feeds = dict(zip(self._recording.feed_names, arguments.feeds, strict=True))
        for name, tensor in self._gradient_feeds.items():
            feeds |= gradient_feeds(name, tensor)
        return self._recording.deliver(run_step(self.step, feeds), arguments)

    def _require_distinct(self, arguments: Arguments) -> None:
        """The step has a copy of each argument, which would miss a write under another name."""
        is_written = {id(tensor): written for tensor, written in self._captured.items()}
        for position, source in enumerate(arguments.sources):
            written = position in self._written
            if id(source) in is_written and (written or is_written[id(source)]):
                name = self._recording.feed_names[position]
                raise ValueError(
                    f"The step overwrites the tensor passed as {name!r} and "
                    "also reaches it under another name. Pass its clone(), or use one name."
                )
            if isinstance(source, Tensor):
                is_written[id(source)] = written

    def _guard_location(self, tracer: Tracer, location: Location, before: Any) -> None:
        after = location.read()
        if location.is_generator:
            if before != after:  # each call needs draws of its own, so this trace serves only one
                self.guards.add(f"the draw from {location.label}", object, None)
        elif same(before, after):
            if location.access is not Access.BUMP:
                self.guards.add(location.label, location.read, before)
        elif _is_traced(after):
            was_input = isinstance(before, Tensor) and before in tracer.state_names
            if was_input or location.access is Access.BUMP:
                assert location.write is not None
                location.write(before)
                raise TraceError(
                    f"The step rebinds {location.label} to a tensor that it computed, which later "
                    f"calls would not see. Keep a tensor there and write {location.label}"
                    ".set_value(...), or return the value."
                )
            if location.access is Access.READ and not _is_traced(before):
                # The next call is traced again, and fails if it wants what this one left there.
                self.guards.add(location.label, location.read, before)
        elif location.is_cache:
            self.guards.add(location.label, location.read, after)
        elif location.access is not Access.BUMP:  # a count that nothing reads counts only traces
            self.guards.add(location.label, location.read, before)
            if location.write:
                self._recording.effects.append((location.write, after))

    def _guard_large_arrays(self, locations: list[Location], program: Program) -> None:
        """Compare in full those that became constants: the step reads that much anyway."""
        sizes = {np.size(constant.attrs["value"]) for constant in program.of(CONSTANT)}
        for location in locations:
            if location.sampled is not None and location.sampled.size in sizes:
                read = functools.partial(full_digest, location.sampled)
                self.guards.add(location.label, read, read())

    def _guard_field(self, tensor: Tensor, field: str, content: Any) -> None:
        label = f"{field.lstrip('_')} of {tensor.name}"
        if isinstance(content, Tensor):
            self.guards.add(label, lambda: tensor._grad is not None, True)
            is_sparse = functools.partial(has_sparse_gradient, tensor)
            self.guards.add(label, is_sparse, is_sparse())
        else:
            self.guards.add(label, functools.partial(getattr, tensor, field), content)


def _summary(item: object) -> int:
    array = as_array(item)
    return hash((array.shape, array.dtype, full_digest(array)))


def _is_traced(item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(item._data, Value)
