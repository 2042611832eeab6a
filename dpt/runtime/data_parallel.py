"""The decorator that turns a function into a compiled step."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dpt.distributed import get_rank
from dpt.runtime.debugging import hooks
from dpt.runtime.driver import call_step, explain_step
from dpt.runtime.nesting import map_leaves
from dpt.runtime.strategies import BuildStrategy, ExecutionStrategy, Options
from dpt.runtime.tracing.arguments import Arguments, Usage, layout_of
from dpt.runtime.tracing.cache import TraceCache
from dpt.runtime.tracing.copies import Copies, write_array
from dpt.runtime.tracing.recording import holds_tensors
from dpt.runtime.untraced import call_untraced
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.foreign import is_array
from dpt.tensor.mode import mode
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Tensor


class DataParallel:
    """A function whose calls run as steps, on all workers."""

    def __init__(self, function: Callable[..., Any], options: Options, trace: bool = True) -> None:
        if not callable(function):
            raise TypeError(f"data_parallel decorates a function, not {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._is_traced = function, options, trace
        self._traces = TraceCache(getattr(self, "__name__", "A step"))
        self._usage = Usage(function)
        self._explanation: Callable[[], str] | None = None

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        if mode.recorder:  # it becomes part of the enclosing step or program
            return self._function(*positional, **keywords)
        if hooks.around_step:
            call = hooks.PendingStep(
                getattr(self, "__name__", "step"),
                functools.partial(self._call_eagerly, positional, keywords),
                functools.partial(self._call, positional, keywords),
                needs_launcher=not self._is_traced,
            )
            return hooks.around_step(call)
        return self._call(positional, keywords)

    def _call(
        self, positional: tuple[Any, ...], keywords: dict[str, Any], retries: bool = True
    ) -> Any:
        arguments = Arguments(positional, keywords, self._usage)
        try:
            if self._is_traced:
                return call_step(self._function, arguments, self._options, self._traces)
            options, is_first = self._options.in_this_process(), self._explanation is None
            result, self._explanation = call_untraced(self._function, arguments, options, is_first)
            return result
        except (TypeError, AttributeError) as error:
            if not (retries and arguments.suspects):
                raise
            return self._retry(self._call, arguments, error)

    def _call_eagerly(
        self, positional: tuple[Any, ...], keywords: dict[str, Any], retries: bool = True
    ) -> Any:
        """As in a step, the body sees arrays as tensors, and its results are detached."""
        in_records: list[tuple[np.ndarray, Tensor]] = []

        def fed(item: Any, path: str, batch: object) -> Any:
            tensor = as_tensor(item) if is_array(item) or is_ragged(item) else item
            if batch is not None and isinstance(item, np.ndarray):
                in_records.append((item, tensor))
            return tensor

        def fetched(item: Any, path: str) -> Any:
            return Tensor(item._read(), item._strength) if isinstance(item, Tensor) else item

        arguments = Arguments(positional, keywords, self._usage)
        copies = Copies(arguments, fed)
        try:
            returned = copies.call(self._function, *copies.of((positional, keywords), ""))
        except (TypeError, AttributeError) as error:
            if not (retries and arguments.suspects):
                raise
            return self._retry(self._call_eagerly, arguments, error)
        for array, tensor in in_records:
            if tensor._was_overwritten:
                write_array(array, tensor)
        for write in copies.writes(()):
            write.apply(arguments, map_leaves(fetched, write.parts, "", holds_tensors))
        return map_leaves(fetched, returned, "", holds_tensors)

    def _retry(self, call: Callable[..., Any], arguments: Arguments, error: Exception) -> Any:
        """A config may hold arrays too, and a body that needs their values gets it as it is."""
        suspects, unfed = arguments.suspects, self._usage.unfed_layouts
        each = [[record] for record in reversed(suspects)]  # a config tends to follow the batch
        for records in [*each, suspects] if len(suspects) > 1 else each:
            layouts = set(map(layout_of, records))
            unfed |= layouts
            try:
                result = call(arguments.positional, arguments.keywords, retries=False)
            except (TypeError, AttributeError):
                unfed -= layouts
                continue
            if get_rank() == 0:
                warnings.warn(
                    f"The body failed on the {type(records[0]).__name__}'s floats and arrays as "
                    "tensors, and was run again on the object itself, which is never split. The "
                    f"failure was: {error}",
                    RuntimeWarning,
                    stacklevel=4,
                )
            return result
        raise error

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as `spawn` sends one, starts without traces."""
        return type(self), (self._function, self._options, self._is_traced)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self) -> str:
        """Print, and return, each collective of the latest call with its cause, size and line."""
        if latest := self._traces.latest:
            return show_unless_checking(functools.partial(explain_step, latest.step))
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

    Args:
        function: Takes the batch as arrays or tensors, whose first axis holds the samples.
        trace: If False, its Python runs at every call, and may depend on data.
        micro_batches: Each worker goes through its rows in that many parts, which takes less
            memory.
        build_strategy: A `static.BuildStrategy`, for how gradients are summed.
        exec_strategy: A `static.ExecutionStrategy`, for threads.

    Example:
        >>> @dpt.data_parallel
        ... def mean_square(x):
        ...     return (x * x).mean()
        >>> mean_square(np.array([1.0, 3.0])).item()
        5.0
    """
    options = Options.of(build_strategy, exec_strategy, micro_batches)
    if not trace and options != Options.of():
        raise ValueError(
            "micro_batches and the strategies shape a compiled step; they need a trace."
        )
    decorate = functools.partial(DataParallel, options=options, trace=trace)
    return decorate if function is None else decorate(function)
