"""Traces a call: runs its body once, to get a step and the guards on which that depends."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dpt.compiler.specialize import prune
from dpt.ir.dims import Shape
from dpt.ir.structural import STORE
from dpt.runtime.collection import pausing_collection
from dpt.runtime.feeds import Feed
from dpt.runtime.guards import frames, hook
from dpt.runtime.guards.checks import Guards
from dpt.runtime.guards.observer import Observer
from dpt.runtime.step import Step
from dpt.runtime.strategies import Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.guarding import guards_of
from dpt.runtime.tracing.recording import Recording, parameter_names, record
from dpt.runtime.tracing.resizing import Resizer, VaryingRun
from dpt.runtime.tracing.sizes import Axes, InputSizes
from dpt.runtime.tracing.tracer import Tracer, gradient_feeds
from dpt.tensor.tensor import Tensor


@dataclass(eq=False)
class Trace:
    """A step, when it may stand for a call, and how that call's arguments and results map to it."""

    step: Step
    guards: Guards
    recording: Recording
    accumulated: dict[str, Tensor]
    """Outside tensors whose gradient so far is an input."""
    captured: dict[Tensor, bool]
    """Captured tensors that could be passed as arguments too, and whether each is written."""
    has_python_ops: bool
    resizer: Resizer | None = None

    def __post_init__(self) -> None:
        self._overwritten = self.recording.overwritten_arguments
        self._overwrites = bool(self._overwritten) or any(self.captured.values())

    def resized(self, sizes: InputSizes) -> "Trace | None":
        """What tracing would give for these sizes, if that can be told without running the body."""
        parts = self.resizer and self.resizer.resize(sizes, self.step, self.guards, self.recording)
        return (
            Trace(*parts, self.accumulated, self.captured, self.has_python_ops) if parts else None
        )

    def feeds(self, arguments: Arguments) -> dict[str, Feed]:
        if self._overwrites:
            self._require_distinct(arguments)
        feeds = dict(zip(self.recording.feed_names, arguments.feeds, strict=True))
        for name, tensor in self.accumulated.items():
            feeds |= gradient_feeds(name, tensor)
        return feeds

    def _require_distinct(self, arguments: Arguments) -> None:
        """The step has a copy of each argument, which would miss a write under another name."""
        is_written = {id(tensor): written for tensor, written in self.captured.items()}
        for position, source in enumerate(arguments.sources):
            written = position in self._overwritten
            if id(source) in is_written and (written or is_written[id(source)]):
                name = self.recording.feed_names[position]
                raise ValueError(
                    f"The step overwrites the tensor passed as {name!r} and "
                    "also reaches it under another name. Pass its clone(), or use one name."
                )
            if isinstance(source, Tensor):
                is_written[id(source)] = written


@pausing_collection()
def trace(
    function: Callable[..., Any],
    arguments: Arguments,
    options: Options,
    workers: int = 1,
    axes: Axes | None = None,
) -> Trace:
    """The sizes on `axes` may vary. If the body cannot bear that, it raises `NeedsPlainSizes`."""
    observer = Observer(is_trial=axes is not None)
    if axes is None:
        return _trace(function, arguments, options, workers, observer)
    with VaryingRun(axes, observer) as run:
        traced = _trace(function, arguments, options, workers, observer, run.shapes)
        run.require_sure(traced.recording, traced.has_python_ops)
        traced.resizer = run.resizer(traced.step, traced.guards, traced.recording)
        plain = traced.resized(axes.sizes)
        assert plain, "a run's own sizes fit it"
        run.settle(plain.recording)
    plain.resizer = traced.resizer
    return plain


def _trace(
    function: Callable[..., Any],
    arguments: Arguments,
    options: Options,
    workers: int,
    observer: Observer,
    shapes: Sequence[Shape | None] = (),
) -> Trace:
    tracer = Tracer(observer.footprint.mark)
    if hook.can_suspend() and frames.can_be_read():
        tracer.call_unobserved = hook.call_untraced
    if options.defers_gradients:
        tracer.gradient_terms = options.bitwise_shards or workers
    names = parameter_names(function, len(arguments.positional))
    named = {**dict(zip(names, arguments.positional, strict=True)), **arguments.keywords}
    labels = {id(item): name for name, item in named.items()}
    observer.footprint.mark(function, getattr(function, "__name__", type(function).__name__))
    for item in arguments.objects:
        observer.footprint.mark(item, labels.get(id(item), type(item).__name__))
    body = functools.update_wrapper(functools.partial(observer.run, function), function, (), ())
    recording = record(tracer, body, arguments, shapes)
    program = prune(tracer.program)
    guards = guards_of(observer, tracer)
    stored = {tracer.state[store.attrs["name"]] for store in program.of(STORE)}
    captured = {x: x in stored for x in tracer.state.values() if not x.persistable}
    step = Step.of(program, tracer.state, tracer.feeds, options)
    return Trace(step, guards, recording, tracer.gradient_feeds, captured, bool(tracer.python_ops))
