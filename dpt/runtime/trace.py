"""A traced call: its Step, when it may be replayed, and what a replay has to leave behind."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.compiler.specialize import prune
from dpt.ir.op import Type
from dpt.ir.program import Program, Value
from dpt.ir.structural import CONSTANT, STORE
from dpt.runtime.arguments import Arguments, is_fed
from dpt.runtime.feeds import Feed, full_digest
from dpt.runtime.guards import Guards, Place, same
from dpt.runtime.nesting import fields_of, leaves, map_leaves
from dpt.runtime.step import Options, Step, placements_of, state_names
from dpt.runtime.teams import run_step
from dpt.runtime.tracer import TraceError, Tracer
from dpt.runtime.usage import Access
from dpt.runtime.watch import find_places
from dpt.tensor import dtypes
from dpt.tensor.dispatch import overwrite
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Firmness, Tensor


@dataclass(frozen=True)
class _Result:
    """Stands for a tensor that the step computes."""

    position: int
    firmness: Firmness


@dataclass(frozen=True)
class _Record:
    """Stands for a dataclass, a namespace or a special kind of dict that holds results."""

    shell: Any
    fields: dict[Any, Any]

    def filled(self, resolve: Callable[[Any, str], Any]) -> Any:
        record = copy.copy(self.shell)
        put = record.__setitem__ if isinstance(record, dict) else object.__setattr__.__get__(record)
        for key, part in map_leaves(resolve, self.fields).items():
            put(key, part)
        return record


class Trace:
    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[tuple[Any, ...], dict[str, Any]],
        arguments: Arguments,
        options: Options,
    ) -> None:
        self.guards = Guards()
        self._effects: list[tuple[Callable[[Any], None], Any]] = []
        """Setters, with what the body passed them: a Python value or a _Result."""
        self._argument_effects: list[tuple[int, Callable[[Tensor, Tensor], None], _Result]] = []
        self._feed_names: list[str] = []

        objects = arguments.objects
        has_self = bool(objects and call[0]) and objects[0] is call[0][0]
        places = find_places(function, objects[0] if has_self else None, objects[has_self:])
        before = [place.read() for place in places]
        tracer = Tracer()
        with mode.using(recorder=tracer, source=_first_line(function)):
            self._record(tracer, function, call, arguments)
        for place, content in zip(places, before, strict=True):
            self._guard_place(tracer, place, content)
        for (_, field), (tensor, content) in tracer.observed.items():
            self._guard_field(tensor, field, content)

        self._gradient_feeds = tracer.gradient_feeds
        program = prune(tracer.program)
        self._guard_large_arrays(places, program)
        state = {name: tracer.state[name]._storage() for name in state_names(program)}
        stored = {tracer.state[store.attrs["name"]] for store in program.of(STORE)}
        self._captured = {x: x in stored for x in tracer.state.values() if not x.persistable}
        """Captured tensors that could be passed as arguments too, and whether each is written."""
        self._written = {i for i, change, _ in self._argument_effects if change is overwrite}
        self._overwrites = bool(self._written) or any(self._captured.values())
        self.step = Step(program, state, placements_of(self._feeds(arguments)), options)

    def run(self, arguments: Arguments) -> Any:
        if self._overwrites:
            self._require_distinct(arguments)
        arrays = run_step(self.step, self._feeds(arguments))

        def resolve(item: Any, path: str = "") -> Any:
            if type(item) is _Result:
                return Tensor(arrays[item.position], item.firmness)
            return item.filled(resolve) if type(item) is _Record else item

        for write, content in self._effects:
            write(resolve(content))
        for position, change, result in self._argument_effects:
            change(arguments.sources[position], resolve(result))
        if type(self._returned) is _Result:
            return resolve(self._returned)
        return map_leaves(resolve, self._returned)

    def _require_distinct(self, arguments: Arguments) -> None:
        """The step has a copy of each argument, which would miss a write under another name."""
        is_written = {id(tensor): written for tensor, written in self._captured.items()}
        for position, source in enumerate(arguments.sources):
            written = position in self._written
            if id(source) in is_written and (written or is_written[id(source)]):
                raise ValueError(
                    f"The step overwrites the tensor passed as {self._feed_names[position]!r} and "
                    "also reaches it under another name. Pass its clone(), or use one name."
                )
            if isinstance(source, Tensor):
                is_written[id(source)] = written

    def _feeds(self, arguments: Arguments) -> dict[str, Feed]:
        feeds = dict(zip(self._feed_names, arguments.feeds, strict=True))
        for name, tensor in self._gradient_feeds.items():
            assert tensor._grad is not None
            feeds[name] = tensor._grad._read()
        return feeds

    def _record(
        self,
        tracer: Tracer,
        function: Callable[..., Any],
        call: tuple[tuple[Any, ...], dict[str, Any]],
        arguments: Arguments,
    ) -> None:
        stand_ins: list[tuple[Tensor, object]] = []

        def stand_in(item: Any, name: str) -> Any:
            if not is_fed(item):
                return item
            feed = arguments.feeds[len(stand_ins)]
            kind = Type(feed.shape, dtypes.as_dtype(feed.dtype))
            tensor = tracer.feed(name, kind, _firmness_of(item), rows=True)
            tensor._stop_gradient = getattr(item, "_stop_gradient", True)
            stand_ins.append((tensor, tensor._data))
            self._feed_names.append(name)
            return tensor

        def result(item: Any, path: str = "") -> Any:
            if isinstance(item, Tensor):
                return _Result(tracer.fetch(item), item._firmness)
            fields = map_leaves(result, fields_of(item))
            has_results = any(type(x) in (_Result, _Record) for x in leaves(fields).values())
            return _Record(item, fields) if has_results else item

        positional, keywords = call
        names = _parameter_names(function, len(positional))
        inputs = [map_leaves(stand_in, x, name) for x, name in zip(positional, names, strict=True)]
        named = {name: map_leaves(stand_in, x, name) for name, x in keywords.items()}
        with mode.using(source=None):
            returned = function(*inputs, **named)
        self._returned = map_leaves(result, returned)

        for (_, field), (tensor, content) in tracer.written.items():
            self._effects.append((functools.partial(setattr, tensor, field), result(content)))
        for position, (tensor, fed) in enumerate(stand_ins):
            if isinstance(arguments.sources[position], Tensor):
                if tensor._data is not fed:
                    self._argument_effects.append((position, overwrite, result(tensor)))
                if tensor._grad is not None:
                    self._argument_effects.append((position, _add_gradient, result(tensor._grad)))

    def _guard_place(self, tracer: Tracer, place: Place, before: Any) -> None:
        after = place.read()
        if place.is_generator:
            if before != after:  # each call needs draws of its own, so this trace serves only one
                self.guards.add(f"the draw from {place.label}", object, None)
        elif same(before, after):
            if place.access is not Access.BUMP:
                self.guards.add(place.label, place.read, before)
        elif _is_traced(after):
            was_input = isinstance(before, Tensor) and before in tracer.state_names
            if was_input or place.access is Access.BUMP:
                assert place.write is not None
                place.write(before)
                raise TraceError(
                    f"The step rebinds {place.label} to a tensor that it computed, which later "
                    f"calls would not see. Keep a tensor there and write {place.label}"
                    ".set_value(...), or return the value."
                )
            if place.access is Access.READ and not _is_traced(before):
                # The next call is traced again, and fails if it wants what this one left there.
                self.guards.add(place.label, place.read, before)
        elif place.is_cache:
            self.guards.add(place.label, place.read, after)
        elif place.access is not Access.BUMP:  # a count that nothing reads counts only traces
            self.guards.add(place.label, place.read, before)
            if place.write:
                self._effects.append((place.write, after))

    def _guard_large_arrays(self, places: list[Place], program: Program) -> None:
        """Compare in full those that became constants: the step reads that much anyway."""
        sizes = {np.size(constant.attrs["value"]) for constant in program.of(CONSTANT)}
        for place in places:
            if place.sampled is not None and place.sampled.size in sizes:
                read = functools.partial(full_digest, place.sampled)
                self.guards.add(place.label, read, read())

    def _guard_field(self, tensor: Tensor, field: str, content: Any) -> None:
        label = f"{field.lstrip('_')} of {tensor.name}"
        if isinstance(content, Tensor):
            self.guards.add(label, lambda: tensor._grad is not None, True)
        else:
            self.guards.add(label, functools.partial(getattr, tensor, field), content)


def _is_traced(item: object) -> bool:
    return isinstance(item, Tensor) and isinstance(item._data, Value)


def _firmness_of(item: object) -> Firmness:
    if isinstance(item, Tensor):
        return item._firmness
    return Firmness.ARRAY if isinstance(item, np.ndarray) else Firmness.NUMBER


def _add_gradient(tensor: Tensor, gradient: Tensor) -> None:
    tensor.grad = gradient if tensor._grad is None else tensor._grad + gradient


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"argument {i}" for i in range(len(names), count)]


def _first_line(function: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"
