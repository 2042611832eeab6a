"""A function's recent traces, by the signature of its arguments."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Hashable

from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.trace import Trace

MOST_TRACES = 32
_FREQUENT_TRACES, _FREQUENT_CALLS = 10, 30


class RetraceWarning(UserWarning):
    """A step is compiled again on many of its calls."""


class TraceCache:
    def __init__(self, name: str) -> None:
        self._name = name
        self._by_signature: dict[Hashable, list[Trace]] = {}
        self._by_age: OrderedDict[Trace, Hashable] = OrderedDict()
        self._calls = 0
        self._missed_at: deque[int] | None = deque(maxlen=_FREQUENT_TRACES)

    @property
    def latest(self) -> Trace | None:
        return next(reversed(self._by_age), None)

    def find(self, arguments: Arguments) -> Trace | None:
        """One whose guards hold."""
        self._calls += 1
        for trace in self._by_signature.get(arguments.signature, ()):
            if trace.guards.hold():
                self._by_age.move_to_end(trace)
                return trace
        self._warn_if_frequent(arguments.signature)
        return None

    def add(self, arguments: Arguments, trace: Trace) -> Trace:
        self._by_signature.setdefault(arguments.signature, []).insert(0, trace)
        self._by_age[trace] = arguments.signature
        if len(self._by_age) > MOST_TRACES:
            oldest, signature = self._by_age.popitem(last=False)
            self._by_signature[signature].remove(oldest)
            if not self._by_signature[signature]:
                del self._by_signature[signature]
        return trace

    def _warn_if_frequent(self, signature: Hashable) -> None:
        if self._missed_at is None:
            return
        self._missed_at.append(self._calls)
        recent = self._calls - self._missed_at[0] < _FREQUENT_CALLS
        if len(self._missed_at) < _FREQUENT_TRACES or not recent:
            return
        self._missed_at = None
        if signature in self._by_signature:
            changed = self._by_signature[signature][0].guards.what_changed()
            cause = f"{changed} keeps changing. Pass it as a float or array argument."
        else:
            cause = (
                "its arguments keep changing in shape or in a Python value, such as an int or an "
                "object. Pad to a few lengths, pass numbers that vary as floats or arrays, and "
                "group arrays in tuples or plain dicts."
            )
        message = f"{self._name} is retraced often, because {cause}"
        warnings.warn(message, RetraceWarning, stacklevel=6)
