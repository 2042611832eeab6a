"""The decorator that turns a function into a compiled step."""

import abc
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

from dpt.distributed import get_world_size
from dpt.runtime.debugging import hooks
from dpt.runtime.driver import call_step, explain_step
from dpt.runtime.nesting import map_leaves
from dpt.runtime.strategies import BuildStrategy, ExecutionStrategy, Options
from dpt.runtime.tracing.arguments import Arguments
from dpt.runtime.tracing.cache import TraceCache
from dpt.runtime.untraced import call_untraced
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.foreign import is_array
from dpt.tensor.mode import mode
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Tensor
from launch import cores


class _Decorated(abc.ABC):
    _needs_launcher = False

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        if mode.recorder:  # it becomes part of the enclosing step or program
            return self._function(*positional, **keywords)
        if hooks.around_step:
            call = hooks.PendingStep(
                getattr(self, "__name__", "step"),
                functools.partial(self._call_eagerly, positional, keywords),
                functools.partial(self._call, positional, keywords),
                needs_launcher=self._needs_launcher,
            )
            return hooks.around_step(call)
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
        self._traces = TraceCache(getattr(self, "__name__", "A step"))

    def _call(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        arguments = Arguments(positional, keywords)
        return call_step(self._function, arguments, self._options, self._traces)

    def explain(self) -> str:
        latest = self._traces.latest
        return show_unless_checking(
            functools.partial(explain_step, latest.step) if latest else None
        )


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
                "CPU_NUM's pool cannot run a trace=False step, so it runs on one worker. Start "
                "the script with dpt-launch.",
                RuntimeWarning,
                stacklevel=3,
            )
        arguments, options = Arguments(positional, keywords), self._options.in_this_process()
        result, self._explanation = call_untraced(self._function, arguments, options, is_first)
        return result

    def explain(self) -> str:
        return show_unless_checking(self._explanation)


def show_unless_checking(explanation: Callable[[], str] | None) -> str:
    """A check's eager run compiles nothing, and must not fail a script that asks about it."""
    if explanation is not None:
        print(text := explanation())
        return text
    if hooks.around_step:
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
