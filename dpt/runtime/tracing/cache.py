"""A function's recent traces, by the signature of its arguments."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from dpt.runtime.step import Step
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.resizing import NeedsPlainSizes
from dpt.runtime.tracing.sizes import Axes, InputSizes
from dpt.runtime.tracing.trace import Trace

MOST_TRACES = 32
MOST_RESIZED = 96
"""Besides those. They share most of their memory with the traces that they come from."""
_MOST_SIMILAR = 8
_MOST_SPARE_STEPS = 8
_FREQUENT_TRACES, _FREQUENT_CALLS = 10, 30


class RetraceWarning(UserWarning):
    """A step is traced again on many of its calls."""


class TraceCache:
    def __init__(self, name: str) -> None:
        self._name = name
        self.latest: Trace | None = None
        self._by_signature: dict[Hashable, list[Trace]] = {}
        self._by_age: OrderedDict[Trace, Hashable] = OrderedDict()
        self._sizes: dict[Trace, InputSizes] = {}
        """For those for which the body ran, and not for those that were resized."""
        self._fixed_axes: set[int] = set()
        """Those whose size the body needs as a plain number, counted through all its arrays."""
        self._fixed_at = ""
        self._spare_steps: OrderedDict[Step, Hashable] = OrderedDict()
        """Those of traces that served only one call. A later trace may give the same again."""
        self._calls = 0
        self._missed_at: deque[int] = deque(maxlen=_FREQUENT_TRACES)
        self._warned_of: set[str] = set()

    def find(self, arguments: Arguments) -> Trace | None:
        """One whose guards hold."""
        self._calls += 1
        for trace in self._by_signature.get(arguments.signature, ()):
            if trace.guards.hold():
                self._by_age.move_to_end(trace)
                self.latest = trace
                return trace
        return self._resize(arguments)

    def _resize(self, arguments: Arguments) -> Trace | None:
        """One that is made from a trace for other sizes."""
        sizes = InputSizes.of(arguments)
        for model in self._similar(sizes):
            if model.resizer and model.guards.hold() and (trace := model.resized(sizes)):
                self._by_age.move_to_end(model)
                self._keep(arguments.signature, trace)
                self.latest = trace
                return trace
        return None

    def _similar(self, sizes: InputSizes) -> list[Trace]:
        """Those for calls that differ at most in their sizes, the newest first."""
        return [x for x, own in reversed(self._sizes.items()) if own.others == sizes.others]

    def trace(self, arguments: Arguments, run_body: Callable[[Axes | None], Trace]) -> Trace:
        """A new one, in which the sizes vary that have differed between calls."""
        sizes = InputSizes.of(arguments)
        similar = self._similar(sizes)
        seen = [self._sizes[x] for x in similar]
        # A body that is traced again for another reason would gain nothing.
        earlier = next((x for x in similar[:_MOST_SIMILAR] if x.guards.hold()), None)
        fixed, fixed_at = set(self._fixed_axes), self._fixed_at
        while earlier and not earlier.has_python_ops and (axes := Axes.of(sizes, seen, fixed)):
            try:
                trace = run_body(axes)
            except NeedsPlainSizes as need:
                fixed, fixed_at = fixed | need.axes, need.place or fixed_at
                continue
            if trace.resizer and _would_differ(trace, earlier, self._sizes[earlier]):
                trace.resizer, fixed = None, fixed | axes.varying
            for axis, place in trace.resizer.stuck_axes() if trace.resizer else ():
                fixed, fixed_at = fixed | {axis}, place
            break
        else:
            trace = run_body(None)
        self._fixed_axes, self._fixed_at = fixed, fixed_at  # unless the body itself has failed
        return trace

    def add(self, arguments: Arguments, trace: Trace) -> Trace:
        """If an earlier trace gave the same step, this one takes that over, compiled as it is."""
        signature = arguments.signature
        self._warn(signature, trace)
        steps = [x.step for x in self._by_signature.get(signature, ())]
        steps += [step for step, own in self._spare_steps.items() if own == signature]
        if not trace.has_python_ops:  # or a pool would keep its old copies of their values
            trace.step = next((x for x in steps if _is_same_step(x, trace.step)), trace.step)
        self.latest = trace
        if trace.guards.can_hold:
            self._sizes[trace] = InputSizes.of(arguments)
            self._keep(signature, trace)
        else:
            self._spare_steps[trace.step] = signature
            self._spare_steps.move_to_end(trace.step)
            if len(self._spare_steps) > _MOST_SPARE_STEPS:
                self._spare_steps.popitem(last=False)
        return trace

    def _keep(self, signature: Hashable, trace: Trace) -> None:
        self._by_signature.setdefault(signature, []).insert(0, trace)
        self._by_age[trace] = signature
        is_traced = trace in self._sizes
        alike = [x for x in self._by_age if (x in self._sizes) == is_traced]
        if len(alike) > (MOST_TRACES if is_traced else MOST_RESIZED):
            self._drop_one(alike)

    def _drop_one(self, traces: list[Trace]) -> None:
        """The oldest whose step another trace keeps, so that nothing must be compiled again."""
        newest = {trace.step: trace for trace in traces}
        trace = next((trace for trace in traces if newest[trace.step] is not trace), traces[0])
        self._sizes.pop(trace, None)
        signature = self._by_age.pop(trace)
        self._by_signature[signature].remove(trace)
        if not self._by_signature[signature]:
            del self._by_signature[signature]

    def _warn(self, signature: Hashable, trace: Trace) -> None:
        self._missed_at.append(self._calls)
        guards, is_recent = trace.guards, self._calls - self._missed_at[0] < _FREQUENT_CALLS
        if guards.unguardable:
            # A body that changed something may only have been setting itself up.
            is_settled = not guards.unrepeatable and guards.hold()
            if is_settled or (self.latest and self.latest.guards.unguardable):
                self._warn_once("is traced at every call", guards.unguardable)
        elif is_recent and len(self._missed_at) == _FREQUENT_TRACES:
            self._warn_once("is retraced often", guards.unrepeatable or self._cause(signature))

    def _cause(self, signature: Hashable) -> str:
        if signature in self._by_signature:
            changed = self._by_signature[signature][0].guards.what_changed()
            return f"{changed} keeps changing. Pass it as a float or array argument."
        if self._fixed_at:
            return (
                f"its arguments keep changing, and {self._fixed_at} needs a size as a plain "
                "number. Compute with dpt's ops there, or pad to a few lengths."
            )
        return (
            "its arguments keep changing in shape or in a Python value, such as an int or an "
            "object. Pad to a few lengths, pass numbers that vary as floats or arrays, and "
            "group arrays in tuples, mappings or dataclasses."
        )

    def _warn_once(self, what: str, cause: str) -> None:
        if what not in self._warned_of:
            self._warned_of.add(what)
            warnings.warn(f"{self._name} {what}, because {cause}", RetraceWarning, stacklevel=8)


def _would_differ(trace: Trace, earlier: Trace, sizes: InputSizes) -> bool:
    """A check on the engine itself: a trace must give the earlier one, if it takes its sizes."""
    resized = trace.resized(sizes)
    return resized is not None and resized.step.digest != earlier.step.digest


def _is_same_step(first: Step, second: Step) -> bool:
    """The digest leaves out names and lines, and has only a checksum or the text of attributes."""
    return (
        first.state == second.state
        and first.digest == second.digest
        and (first.feed_names, first.sharded_state) == (second.feed_names, second.sharded_state)
        and all(
            one.op is other.op
            and one.source == other.source
            and all(map(_is_same_attribute, one.attrs.values(), other.attrs.values()))
            for one, other in zip(first.program, second.program, strict=True)
        )
    )


def _is_same_attribute(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_is_same_attribute, first, second))
    if isinstance(first, dict):
        return _is_same_attribute(list(first.items()), list(second.items()))
    return first is second or bool(first == second)
