"""Writes to views, such as `z[0][1] = 5`.

Tensors share no memory, so a view only remembers how it was taken. A write to one that nothing
else holds, by a statement that keeps no result, could never be read: it goes to the base instead.
Any other view is a copy, and a write to it that looks lost is warned of. Only the user's calls
count, so within dpt every view is a plain copy.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from dpt.spellings.keywords import explaining_keywords
from dpt.tensor.call_sites import Result, is_in, is_temporary, result_of_call
from dpt.tensor.mode import mode
from dpt.tensor.recorder import Recorder
from dpt.tensor.tensor import Link, Tensor
from dpt.tensor.unread_writes import UnreadWrite

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN = {int, type(None)}
_MOST_LINKS = 32  # or `x = x[1:]` in a loop would remember every turn


class _Path(NamedTuple):
    """The way to a view from the nearest tensor behind it that is still alive."""

    base: Tensor
    links: tuple[Link, ...]

    def follow(self, x: Tensor) -> Tensor:
        for link in self.links:
            x = link.function(x, *link.arguments, **link.keywords)
            if link.part is not None:
                x = x[link.part]
        return x


def view(when: Callable[..., bool] | None = None, detaches: bool = False) -> Callable[[F], F]:
    """Declare that a function gives a view, or a list of views, of its first argument.

    `when` takes the other arguments, if only some give a view. The function must pick and arrange
    elements by position alone, since a write repeats it on a tensor of positions.
    """

    def decorate(function: F) -> F:
        function = explaining_keywords(function)  # here, since `viewing` looks at its caller
        first = next(iter(inspect.signature(function).parameters))

        @functools.wraps(function)
        def viewing(*given: Any, **named: Any) -> Any:
            x = given[0] if given else named.get(first)
            if not isinstance(x, Tensor) or is_in(sys._getframe(1)):
                return function(*given, **named)
            if when and not when(*given[1:]):
                return function(*given, **named)
            if x._unread or x._unread_in_views or (x._links and mode.recorder):
                with _unwatched(x):
                    result = function(*given, **named)
            else:
                result = function(*given, **named)
            arguments = tuple(map(_frozen, given[1:]))
            keywords = named and {key: _frozen(item) for key, item in named.items() if key != first}
            fields = weakref.ref(x), x._was_overwritten, detaches, function, arguments, keywords
            earlier = x._links[1 - _MOST_LINKS :]
            if isinstance(result, Tensor):
                result._links = (*earlier, Link(*fields, None))
            else:
                for position, part in enumerate(result):
                    part._links = (*earlier, Link(*fields, position))
            return result

        return cast(F, viewing)

    return decorate


def _frozen(item: Any) -> Any:
    """The argument as it is now: an index may be a counter that moves on before the write."""
    kind = type(item)
    if kind in _PLAIN:
        return item
    if kind is tuple or kind is list:
        return kind(map(_frozen, item))
    if kind is slice:
        bounds = item.start, item.stop, item.step
        return item if _PLAIN.issuperset(map(type, bounds)) else slice(*map(_frozen, bounds))
    if isinstance(item, Tensor):
        return item.detach()
    return item.copy() if kind is np.ndarray else item


def writes(
    parameter: str,
    returns_it: bool = True,
    recorder_for: Callable[..., Recorder[Tensor] | None] | None = None,
) -> Callable[[F], F]:
    """Declare that a function changes the tensor given as `parameter`, which may be a view.

    `recorder_for` takes the base and the operands, if the write is not always recorded.
    """

    def decorate(function: F) -> F:
        function = explaining_keywords(function)  # here, since `writing` looks at its caller
        position = list(inspect.signature(function).parameters).index(parameter)

        @functools.wraps(function)
        def writing(*given: Any, **named: Any) -> Any:
            holder: Any = given if position < len(given) else named
            key = position if holder is given else parameter
            is_given = holder is given or key in named
            if not (is_given and isinstance(holder[key], Tensor) and holder[key]._links):
                return function(*given, **named)
            caller = sys._getframe(1)
            if is_in(caller):
                return function(*given, **named)
            is_unnamed = is_temporary(holder, key, caller)  # before anything here names it
            x = holder[key]
            operands = [item for item in (*given, *named.values()) if item is not x]

            def write(target: Tensor) -> Any:
                if holder is named:
                    return function(*given, **{**named, parameter: target})
                return function(*given[:position], target, *given[position + 1 :], **named)

            fate = result_of_call(caller) if returns_it else Result.DISCARDED
            if is_unnamed and fate is Result.DISCARDED and (path := _open_path(x)):
                recorder = recorder_for(path.base, *operands) if recorder_for else mode.recorder
                with mode.using(recorder=recorder):
                    return _write_through(x, path, write, caller)
            is_chained = is_unnamed and fate is Result.CHAINED and _is_unchanged(x)
            with _unwatched(x):
                result = write(x)
            x._is_in_chain = is_chained
            if any(_is_source(operand, x) for operand in operands):
                x._links = x._links if is_chained else ()  # as in `average.lerp_(w, 0.1)`
            else:
                _watch(x, caller)
            if x._unread and is_unnamed and fate is Result.RETURNED and _is_step_body(caller):
                x._unread.warn("the step returns the copy")
            return result

        return cast(F, writing)

    return decorate


def note_unread_write(x: Tensor, value: Tensor) -> None:
    """A step has given its argument `x` that value, and has not read it."""
    writer = sys._getframe()
    while is_in(writer) and writer.f_back:
        writer = writer.f_back
    _watch(x, writer)


def _write_through(
    x: Tensor, path: _Path, write: Callable[[Tensor], Any], caller: FrameType
) -> Any:
    base = path.base
    with _unwatched(x), _unwatched(base):
        # Taken anew, since working out the operands may have changed the base.
        changed = x if x._is_in_chain else path.follow(base)
        result = write(changed)
        is_tracked = mode.grad_enabled and not any(link.detaches for link in path.links)
        if all(link.detaches for link in path.links):
            base.set_value(changed)
        else:
            if is_tracked:
                base._check_gradient_is_kept(changed)
            _put(path, changed, is_tracked)
    _watch(base, caller)
    return result


def _put(path: _Path, value: Tensor, is_tracked: bool) -> None:
    """If the path opens with an index, as in `out[t][0]`, the rest works on that part alone."""
    base, (first, *rest) = path
    if first.function.__name__ != "__getitem__":
        base._put(path.follow, value, is_tracked)
        return
    if rest:
        part = base[first.arguments[0]]
        _put(_Path(part, tuple(rest)), value, is_tracked)
        value = part
    base._put_at(first.arguments[0], value, is_tracked)


def _path(x: Tensor) -> _Path | None:
    for start in reversed(range(len(x._links))):
        if (base := x._links[start].parent()) is not None:
            return _Path(base, x._links[start:])
    return None


def _open_path(x: Tensor) -> _Path | None:
    """None too if it leads through a copy with changes of its own, which the base must not get."""
    path = _path(x)
    if path and _is_unchanged(x) and not any(link.was_changed for link in path.links[1:]):
        return path
    return None


def _is_unchanged(x: Tensor) -> bool:
    """But for the earlier calls of a chain such as `w.detach().scale_(0.9).add_(y)`."""
    return x._is_in_chain or not x._was_overwritten


def _is_source(operand: object, x: Tensor) -> bool:
    """Whether `x` is a detach() of it. Whoever mixes the two knows that they are two tensors."""
    if not (isinstance(operand, Tensor) and x._links and x._links[-1].detaches):
        return False
    source = x._links[-1].parent()
    is_twin = operand._links and operand._links[-1].detaches
    return source is not None and (
        operand is source or (bool(is_twin) and operand._links[-1].parent() is source)
    )


def _is_step_body(frame: FrameType) -> bool:
    return frame.f_back is not None and is_in(frame.f_back, "dpt.runtime.")


def _watch(x: Tensor, writer: FrameType) -> None:
    """Have the write that `x` has just had warned of, if it turns out to be lost."""
    if x.persistable or not (path := _path(x)):
        return
    watchers: set[UnreadWrite] = set()
    # A named detach() is the usual way to keep a copy while the tensor goes on being used.
    if not x._links[-1].detaches:
        watchers = path.base._unread_in_views = path.base._unread_in_views or watchers
    if x._unread:
        x._unread.settle()
    x._unread = UnreadWrite(x, writer, watchers)


@contextlib.contextmanager
def _unwatched(x: Tensor) -> Iterator[None]:
    """For taking a view of `x` or writing to it, neither of which shows how it is meant."""
    if x._unread:
        x._unread.settle()
        x._unread = None
    links, in_views = x._links, x._unread_in_views
    x._unread_in_views = None
    try:
        yield
    finally:
        x._links, x._unread_in_views = links, in_views
