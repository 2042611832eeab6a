"""The decorator that turns a function into a compiled step."""

import abc
import functools
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

from dpt.distributed import get_world_size
from dpt.runtime.driver import report, run_alone_or_launched
from dpt.runtime.nesting import map_leaves
from dpt.runtime.step import Step
from dpt.runtime.strategies import BuildStrategy, ExecutionStrategy, Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.trace import Trace
from dpt.runtime.untraced import run_untraced
from dpt.tensor import dtypes, probe
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.foreign import is_array
from dpt.tensor.mode import mode
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Tensor
from launch import cores

MOST_TRACES = 32
_FREQUENT_TRACES, _FREQUENT_CALLS = 10, 30


class RetraceWarning(UserWarning):
    """A step is compiled again on many of its calls."""


class _Decorated(abc.ABC):
    _needs_launcher = False

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        if mode.recorder:  # it becomes part of the enclosing step or program
            return self._function(*positional, **keywords)
        if probe.runner:
            call = probe.Call(
                getattr(self, "__name__", "step"),
                functools.partial(self._call_eagerly, positional, keywords),
                functools.partial(self._call, positional, keywords),
                needs_launcher=self._needs_launcher,
            )
            return probe.runner(call)
        return self._call(positional, keywords)

    def _call_eagerly(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """As in a step, the body sees arrays as tensors, and its results are detached."""

        def fed(item: Any, path: str) -> Any:
            return as_tensor(item) if is_array(item) or is_ragged(item) else item

        def fetched(item: Any, path: str) -> Any:
            return Tensor(item._read(), item._strength) if isinstance(item, Tensor) else item

        inputs, named = map_leaves(fed, (positional, keywords))
        return map_leaves(fetched, self._function(*inputs, **named))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as `spawn` sends one, starts without traces."""
        return type(self), (self._function, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @abc.abstractmethod
    def _call(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def explain(self) -> str:
        """Print, and return, each collective of the latest call with its cause, size and line."""


class DataParallel(_Decorated):
    """A function whose calls run as compiled steps, on all workers."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self._traces: dict[Hashable, list[Trace]] = {}
        self._by_age: OrderedDict[Trace, Hashable] = OrderedDict()
        self._latest: Step | None = None
        self._calls = 0
        self._traced_at: deque[int] | None = deque(maxlen=_FREQUENT_TRACES)

    def _call(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._calls += 1
        arguments = Arguments(positional, keywords)
        signature = arguments.signature, mode.grad_enabled, mode.precision, dtypes.as_dtype(None)
        for trace in self._traces.get(signature, ()):
            if trace.guards.hold():
                self._by_age.move_to_end(trace)
                break
        else:
            self._warn_if_frequent(signature)
            trace = Trace(
                self._function, (positional, keywords), arguments, self._options.in_this_process()
            )
            self._remember(signature, trace)
        self._latest = trace.step
        return trace.run(arguments)

    def explain(self) -> str:
        return show_unless_checking(
            functools.partial(report, self._latest) if self._latest else None
        )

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
        warnings.warn(f"{name} is retraced often, because {cause}", RetraceWarning, stacklevel=4)


class Untraced(_Decorated):
    """A function whose body runs at every call, with each op shared out among launched workers."""

    _needs_launcher = True

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self._explanation: Callable[[], str] | None = None

    def _call(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_first = self._explanation is None
        if is_first and get_world_size() == 1 and (cores.cpu_num() or 1) > 1:
            warnings.warn(
                "CPU_NUM's helpers cannot run a trace=False step, so it runs on one worker. Start "
                "the script with dpt-launch.",
                RuntimeWarning,
                stacklevel=3,
            )
        call, options = (positional, keywords), self._options.in_this_process()
        arguments = Arguments(positional, keywords)
        result, self._explanation = run_alone_or_launched(
            lambda team: run_untraced(self._function, call, arguments, options, team, is_first)
        )
        return result

    def explain(self) -> str:
        return show_unless_checking(self._explanation)


def show_unless_checking(explanation: Callable[[], str] | None) -> str:
    """A check's eager run compiles nothing, and must not fail a script that asks about it."""
    if explanation is not None:
        print(text := explanation())
        return text
    if probe.is_active():
        return ""
    raise RuntimeError("There is nothing to explain yet: run the step once first.")


def data_parallel(
    function: Callable[..., Any] | None = None,
    *,
    trace: bool = True,
    micro_batches: int = 1,
    build_strategy: BuildStrategy | None = None,
    exec_strategy: ExecutionStrategy | None = None,
) -> Any:
    """Run `function` as one step, with its batch shared out among the workers.

    It is written for the whole batch, and gives the same result with or without this decorator.
    With `trace=False` its Python runs at every call, and may depend on data. With `micro_batches`,
    each worker goes through its rows in that many parts, which takes less memory.
    """
    options = Options.of(build_strategy, exec_strategy, micro_batches)
    if not trace and options != Options.of():
        raise ValueError(
            "micro_batches and the strategies shape a compiled step; they need a trace."
        )

    def decorate(function: Callable[..., Any]) -> _Decorated:
        if not callable(function):
            raise TypeError(f"data_parallel decorates a function, not {type(function).__name__}.")
        return (DataParallel if trace else Untraced)(function, options)

    return decorate if function is None else decorate(function)
