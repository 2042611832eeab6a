"""Lists and tuples that notice being read. A batch's names select a trace only if they are."""

import gc
import weakref
from collections.abc import Callable
from typing import Any


class Watch:
    """Whether a body has used the sequence that it was given."""

    def __init__(self) -> None:
        self.is_read = False
        self._given: Callable[[], object] = lambda: None

    def over(self, sequence: list[Any] | tuple[Any, ...]) -> Any:
        """A copy to give the body."""
        watched: Any = (WatchedList if type(sequence) is list else WatchedTuple)(sequence)
        watched._link = _Link(self)
        self._given = weakref.ref(watched._link)
        return watched

    def is_used(self) -> bool:
        """Read, or kept for later. Ask once all of dpt's own references to the copy are gone."""
        if not self.is_read and self._given() is not None:
            gc.collect()
        return self.is_read or self._given() is not None


class _Link:
    """Lives as long as its sequence, since a tuple takes no weak reference."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch


def _noticing(method: Callable[..., Any]) -> Callable[..., Any]:
    def notice(self: Any, *arguments: Any, **keywords: Any) -> Any:
        self._link.watch.is_read = True
        return method(self, *arguments, **keywords)

    return notice


def _watched(base: type) -> type:
    """CPython takes shortcuts only for exact lists and tuples, so all reads pass through here."""
    unwatched = ("__new__", "__init__", "__getattribute__", "__class_getitem__")
    methods = {name: x for name, x in vars(base).items() if callable(x) and name not in unwatched}
    methods["__radd__"] = lambda self, other: NotImplemented  # `[] + self` would be a shortcut
    methods["__reduce_ex__"] = lambda self, protocol: (base, (base(self),))
    return type(base.__name__, (base,), {name: _noticing(x) for name, x in methods.items()})


WatchedList, WatchedTuple = _watched(list), _watched(tuple)


def unwatched(item: Any) -> Any:
    """A plain list or tuple in place of a watched one, which counts as reading it."""
    return type(item).__base__(item) if type(item) in (WatchedList, WatchedTuple) else item  # type: ignore[misc]
