"""The decorator that turns a function into a compiled step."""

import functools
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

from dpt.runtime.arguments import Arguments
from dpt.runtime.step import Options, Step
from dpt.runtime.teams import report
from dpt.runtime.trace import Trace
from dpt.tensor import dtypes
from dpt.tensor.mode import mode

MOST_TRACES = 64
_FREQUENT_TRACES, _FREQUENT_CALLS = 10, 30


class RetraceWarning(UserWarning):
    """A step is compiled again on many of its calls."""


class DataParallel:
    """A function whose calls run as compiled steps, on all workers."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._traces: dict[Hashable, list[Trace]] = {}
        self._by_age: OrderedDict[Trace, Hashable] = OrderedDict()
        self._latest: Step | None = None
        self._calls = 0
        self._traced_at: deque[int] | None = deque(maxlen=_FREQUENT_TRACES)

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        if mode.recorder:  # it becomes part of the enclosing step or program
            return self._function(*positional, **keywords)
        self._calls += 1
        arguments = Arguments(positional, keywords)
        signature = arguments.signature, mode.grad_enabled, dtypes.as_dtype(None)
        for trace in self._traces.get(signature, ()):
            if trace.guards.hold():
                self._by_age.move_to_end(trace)
                break
        else:
            self._warn_if_frequent(signature)
            trace = Trace(self._function, (positional, keywords), arguments, self._options)
            self._remember(signature, trace)
        self._latest = trace.step
        return trace.run(arguments)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self) -> str:
        """Print, and return, each collective of the latest call with its cause, size and line."""
        return report(self._latest)

    def _remember(self, signature: Hashable, trace: Trace) -> None:
        self._traces.setdefault(signature, []).insert(0, trace)
        self._by_age[trace] = signature
        if len(self._by_age) > MOST_TRACES:
            oldest, its_signature = self._by_age.popitem(last=False)
            self._traces[its_signature].remove(oldest)
            if not self._traces[its_signature]:
                del self._traces[its_signature]

    def _warn_if_frequent(self, signature: Hashable) -> None:
        if self._traced_at is None:
            return
        self._traced_at.append(self._calls)
        recent = self._calls - self._traced_at[0] < _FREQUENT_CALLS
        if len(self._traced_at) < _FREQUENT_TRACES or not recent:
            return
        self._traced_at = None
        if signature in self._traces:
            changed = self._traces[signature][0].guards.what_changed()
            cause = f"{changed} keeps changing. Pass it as a float or array argument."
        else:
            cause = (
                "its arguments keep changing in shape or in a Python value, such as an int or an "
                "object. Pad to a few lengths, pass numbers that vary as floats or arrays, and "
                "group arrays in tuples or plain dicts."
            )
        name = getattr(self, "__name__", "A step")
        warnings.warn(f"{name} is retraced often, because {cause}", RetraceWarning, stacklevel=3)


def data_parallel(function: Callable[..., Any]) -> DataParallel:
    """Run `function` as one compiled step, with its batch shared out among the workers.

    It is written for the whole batch, and gives the same result with or without this decorator.
    """
    if not callable(function):
        raise TypeError(f"data_parallel decorates a function, not {type(function).__name__}.")
    return DataParallel(function, Options())
