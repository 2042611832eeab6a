"""A traced call: its Step, when it may be replayed, and what a replay has to leave behind."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.compiler.specialize import prune
from dpt.ir.op import Type
from dpt.ir.program import Value
from dpt.runtime.arguments import Arguments, is_fed
from dpt.runtime.feeds import Feed
from dpt.runtime.nesting import map_leaves
from dpt.runtime.step import Options, Step, placements_of, state_names
from dpt.runtime.teams import run_step
from dpt.runtime.tracer import TraceError, Tracer
from dpt.runtime.watch import Place, find_places, same
from dpt.tensor import dtypes
from dpt.tensor.dispatch import overwrite
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Firmness, Tensor


@dataclass(frozen=True)
class _Result:
    """Stands for a tensor that the step computes."""

    position: int
    firmness: Firmness


class Trace:
    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[tuple[Any, ...], dict[str, Any]],
        arguments: Arguments,
        options: Options,
    ) -> None:
        self._labels: list[str] = []
        self._readers: list[Callable[[], Any]] = []
        self._expected: list[Any] = []
        self._effects: list[tuple[Callable[[Any], None], Any]] = []
        """Setters, with what the body passed them: a Python value or a _Result."""
        self._argument_effects: list[tuple[int, Callable[[Tensor, Tensor], None], _Result]] = []
        self._feed_names: list[str] = []

        places = find_places(function, arguments.objects)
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
        state = {name: tracer.state[name]._storage() for name in state_names(program)}
        self.step = Step(program, state, placements_of(self._feeds(arguments)), options)

    def is_current(self) -> bool:
        now = list(map(operator.call, self._readers))
        return all(map(operator.is_, self._expected, now)) or all(map(same, self._expected, now))

    def what_changed(self) -> str:
        guards = zip(self._labels, self._readers, self._expected, strict=True)
        return next(label for label, read, expected in guards if not same(expected, read()))

    def run(self, arguments: Arguments) -> Any:
        arrays = run_step(self.step, self._feeds(arguments))

        def resolve(item: Any, path: str = "") -> Any:
            return Tensor(arrays[item.position], item.firmness) if type(item) is _Result else item

        for write, content in self._effects:
            write(resolve(content))
        for position, change, result in self._argument_effects:
            change(arguments.sources[position], resolve(result))
        if type(self._returned) is _Result:
            return resolve(self._returned)
        return map_leaves(resolve, self._returned)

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
            return _Result(tracer.fetch(item), item._firmness) if isinstance(item, Tensor) else item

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
        if not same(before, after):  # the body itself changed it
            if isinstance(after, Tensor) and isinstance(after._data, Value):
                if isinstance(before, Tensor) and before in tracer.state_names:
                    place.write(before)  # type: ignore[misc]
                    raise TraceError(
                        f"The step rebinds {place.label} to a tensor that it computed, which later "
                        f"calls would not see. Write {place.label}.set_value(...) instead."
                    )
                return
            if place.write is None or not (place.is_used or isinstance(after, bool)):
                return  # bookkeeping, such as a log of calls, which happens only while tracing
            self._effects.append((place.write, after))
        self._guard(place.label, place.read, before)

    def _guard_field(self, tensor: Tensor, field: str, content: Any) -> None:
        label = f"{field.lstrip('_')} of {tensor.name}"
        if isinstance(content, Tensor):
            self._guard(label, lambda: tensor._grad is not None, True)
        else:
            self._guard(label, functools.partial(getattr, tensor, field), content)

    def _guard(self, label: str, read: Callable[[], Any], expected: Any) -> None:
        self._labels.append(label)
        self._readers.append(read)
        self._expected.append(expected)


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
