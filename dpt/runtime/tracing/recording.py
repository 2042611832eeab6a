"""One recorded run of a step's body: its inputs, its results, and what it leaves behind."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpt.ir.dims import Shape, Symbol
from dpt.ops.embedding import RowGradient
from dpt.runtime.accumulation import defer_gradient, keep_terms, probe
from dpt.runtime.nesting import holds, map_leaves
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.copies import Copies, Write, write_array
from dpt.runtime.tracing.tracer import Tracer
from dpt.runtime.tracing.watched import unwatched
from dpt.runtime.unsplit import unsplit_data
from dpt.tensor.dispatch import as_tensor, overwrite
from dpt.tensor.mode import mode
from dpt.tensor.provenance import attributed_to
from dpt.tensor.tensor import Strength, Tensor
from dpt.tensor.views import note_unread_write


class _Result:
    """Stands for a tensor that the step computes."""

    def __init__(self, position: int, strength: Strength, lengths: int | None) -> None:
        self.position, self.strength = position, strength
        self.lengths = lengths
        """Where its samples' lengths are, if it is ragged."""

    def tensor(self, arrays: list[np.ndarray]) -> Tensor:
        tensor = Tensor(arrays[self.position], self.strength)
        if self.lengths is not None:
            tensor._lengths = Tensor(arrays[self.lengths])
        return tensor


@dataclass(frozen=True)
class _Size:
    """Stands for a size that only a run finds, such as how many rows a mask selects."""

    position: int


@dataclass(frozen=True)
class _Rows:
    """Stands for a sparse gradient that the step leaves in a table's `grad`."""

    ids: _Result
    rows: _Result
    table: Tensor


class _StandIn(NamedTuple):
    """The tensor that the body is given for an argument, and the value that it began with."""

    name: str
    argument: object
    tensor: Tensor
    fed: object
    batch: object
    """The record that the argument is in, if any."""


@dataclass
class Recording:
    """How a call's arguments become a step's feeds, and its results what the body returned."""

    feed_names: list[str]
    returned: Any
    effects: list[tuple[Callable[[Any], None], Any]]
    """Setters, with what the body passed them: a Python value or a _Result."""
    flags: list[tuple[Tensor, str, bool | None]]
    """Fields of tensors that the body set to no tensor, as `clear_grad` does for each parameter."""
    argument_effects: list[tuple[int, Callable[[Any, Tensor], None], _Result]]
    writes: list[Write]
    """To the records among the arguments."""
    unsplit: str | None
    """The data that the step works on, if that is not a batch."""

    @property
    def overwritten_arguments(self) -> set[int]:
        return {position for position, change, _ in self.argument_effects if change is overwrite}

    def deliver(self, arrays: list[np.ndarray], arguments: Arguments) -> Any:
        """Carry out the body's effects with a run's results, and return what the body returned."""
        resolve = functools.partial(_resolved, arrays)
        for write, content in self.effects:
            write(resolve(content))
        for tensor, field, flag in self.flags:
            setattr(tensor, field, flag)
        for position, change, result in self.argument_effects:
            change(arguments.sources[position], resolve(result))
        for written in self.writes:
            written.apply(arguments, map_leaves(resolve, written.parts, "", _holds_results))
        if type(self.returned) is _Result:
            return resolve(self.returned)
        return map_leaves(resolve, self.returned, "", _holds_results)


def _resolved(arrays: list[np.ndarray], item: Any, path: str = "") -> Any:
    if type(item) is _Size:
        return int(arrays[item.position])
    if type(item) is _Rows:
        return RowGradient([(item.ids.tensor(arrays), item.rows.tensor(arrays))], item.table)
    return item.tensor(arrays) if type(item) is _Result else item


def record(
    tracer: Tracer,
    function: Callable[..., Any],
    arguments: Arguments,
    shapes: Sequence[Shape | None] = (),
) -> Recording:
    """Run the body, with a feed standing in for each array. `shapes` are for `Tracer.feed`."""
    stand_ins: list[_StandIn] = []

    def stand_in(item: Any, name: str, batch: object) -> Any:
        feed, shape = arguments.feeds[len(stand_ins)], shapes[len(stand_ins)] if shapes else None
        tensor = tracer.feed(name, feed, _strength_of(item), rows=True, shape=shape)
        tensor._stop_gradient = getattr(item, "_stop_gradient", True)
        stand_ins.append(_StandIn(name, item, tensor, tensor._data, batch))
        return item if isinstance(item, float | np.floating) and tracer.can_read else tensor

    with mode.using(recorder=tracer), attributed_to(_first_line(function)):
        positional, keywords = arguments.positional, arguments.keywords
        names = parameter_names(function, len(positional))
        copies = Copies(arguments, stand_in, watches=not tracer.can_read)
        inputs = [copies.of(*pair) for pair in zip(positional, names, strict=True)]
        named = {name: copies.of(x, name) for name, x in keywords.items()}
        with attributed_to(None):
            returned = copies.call(function, inputs, named)
        tracer.catch_up_all()
        returned = _with_results(tracer, returned)
        effects, argument_effects = _effects(tracer), _argument_effects(tracer, stand_ins)
        overwritten = [x.batch for x in stand_ins if x.batch is not None and _is_overwritten(x)]
        writes = [
            Write(write.container, _with_results(tracer, write.parts), write.removed)
            for write in copies.writes(overwritten)
        ]
        recording = Recording(
            [x.name for x in stand_ins],
            returned,
            list(effects),
            [
                (x, field, flag)
                for (_, field), (x, flag) in tracer.written.items()
                if _is_flag(flag)
            ],
            list(argument_effects),
            writes,
            unsplit_data(tracer.program, tracer.state),
        )
    tracer.warn_of_unused()
    return recording


def _effects(tracer: Tracer) -> Iterator[tuple[Callable[[Any], None], Any]]:
    result, terms = functools.partial(_fetched, tracer), []
    for value, callback in tracer.callbacks:
        yield callback, result(Tensor(value))
    for (_, field), (tensor, content) in tracer.written.items():
        if _is_flag(content):
            continue
        if isinstance(content, RowGradient) and content.is_sparse:
            ids, rows = content.merged()
            content = _Rows(result(ids), result(rows), tensor)
        elif field == "_grad" and content is not None and tracer.gradient_terms > 1:
            terms.append(keep_terms(tensor, content, tracer.gradient_terms))
            yield functools.partial(defer_gradient, tensor), terms[-1]
            continue
        else:
            content = result(content)
        yield functools.partial(setattr, tensor, field), content
    if terms:
        tracer.fetch(probe(terms))


def _is_flag(content: object) -> bool:
    return content is None or type(content) is bool


def _argument_effects(tracer: Tracer, stand_ins: list[_StandIn]) -> Iterator[Any]:
    for position, stand_in in enumerate(stand_ins):
        _, argument, tensor, _, batch = stand_in
        if isinstance(argument, Tensor):
            if _is_overwritten(stand_in):
                is_read = any(tensor._data in operation.inputs for operation in tracer.program)
                yield position, overwrite, _fetched(tracer, tensor)
                if not is_read:
                    yield position, note_unread_write, _fetched(tracer, tensor)
            if tensor._grad is not None:
                yield position, _add_gradient, _fetched(tracer, tensor._grad)
        elif batch is not None and isinstance(argument, np.ndarray) and _is_overwritten(stand_in):
            yield position, write_array, _fetched(tracer, tensor)


def _is_overwritten(stand_in: _StandIn) -> bool:
    return stand_in.tensor._data is not stand_in.fed


def _with_results(tracer: Tracer, item: Any) -> Any:
    return map_leaves(functools.partial(_fetched, tracer), item, "", holds_tensors)


def _fetched(tracer: Tracer, item: Any, path: str = "") -> Any:
    """What stands for the item, once it is a result of the step."""
    if isinstance(item, Tensor):
        lengths = None if item._lengths is None else tracer.fetch(item._lengths)
        return _Result(tracer.fetch(item), item._strength, lengths)
    if isinstance(item, Symbol):
        return _Size(tracer.fetch(as_tensor(item)))
    plain = unwatched(item)
    return item if plain is item else _with_results(tracer, plain)


def holds_tensors(record: object) -> bool:
    """Or sizes that a run finds. One of those is not itself taken apart."""
    is_record = not isinstance(record, Symbol)
    return is_record and holds(record, lambda part: isinstance(part, Tensor | Symbol), None)


def _holds_results(record: object) -> bool:
    return holds(record, lambda part: type(part) in (_Result, _Size), None)


def _strength_of(item: object) -> Strength:
    if isinstance(item, Tensor):
        return item._strength
    return Strength.NUMBER if isinstance(item, float | np.floating) else Strength.ARRAY


def _add_gradient(tensor: Tensor, gradient: Tensor) -> None:
    tensor.grad = gradient if tensor._grad is None else tensor._grad + gradient


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"argument {i}" for i in range(len(names), count)]


def _first_line(function: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"
