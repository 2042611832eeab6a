"""A function's recent traces, by the signature of its arguments."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any

import numpy as np

from dpt.runtime.step import Step
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.trace import Trace

MOST_TRACES = 32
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
        return None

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
            self._by_signature.setdefault(signature, []).insert(0, trace)
            self._by_age[trace] = signature
            if len(self._by_age) > MOST_TRACES:
                self._drop_one()
        else:
            self._spare_steps[trace.step] = signature
            self._spare_steps.move_to_end(trace.step)
            if len(self._spare_steps) > _MOST_SPARE_STEPS:
                self._spare_steps.popitem(last=False)
        return trace

    def _drop_one(self) -> None:
        """The oldest whose step another trace keeps, so that nothing must be compiled again."""
        newest = {trace.step: trace for trace in self._by_age}
        spare = (trace for trace in self._by_age if newest[trace.step] is not trace)
        trace = next(spare, None) or next(iter(self._by_age))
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
        return (
            "its arguments keep changing in shape or in a Python value, such as an int or an "
            "object. Pad to a few lengths, pass numbers that vary as floats or arrays, and "
            "group arrays in tuples, mappings or dataclasses."
        )

    def _warn_once(self, what: str, cause: str) -> None:
        if what not in self._warned_of:
            self._warned_of.add(what)
            warnings.warn(f"{self._name} {what}, because {cause}", RetraceWarning, stacklevel=8)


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
