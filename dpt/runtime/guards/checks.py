"""The check that the locations on which a trace depends still hold what it saw."""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from dpt.runtime.guards.frames import NULL

_BY_VALUE = (int, str, bytes, range, np.dtype, types.MethodType, types.BuiltinMethodType)
_BY_BITS = (float, complex, np.generic)  # 0.0 is not -0.0, and NaN is NaN


def same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    kind = type(now)
    if type(before) is not kind:
        return False
    if issubclass(kind, tuple):
        return len(before) == len(now) and _all_same(before, now)
    if issubclass(kind, _BY_BITS):
        return np.array(before).tobytes() == np.array(now).tobytes()
    return issubclass(kind, (*_BY_VALUE, types.MethodWrapperType)) and bool(before == now)


def _all_same(before: Sequence[Any], now: Sequence[Any]) -> bool:
    if all(map(operator.is_, before, now)):
        return True
    differ = list(map(operator.is_not, before, now))
    return all(map(same, compress(before, differ), compress(now, differ)))


class _Group:
    """Guards that are read in one way, with no Python code run for each while all is the same."""

    def __init__(self, function: Callable[..., Any], arity: int) -> None:
        self._function = function
        self._columns: list[list[Any]] = [[] for _ in range(arity)]
        self._expected: list[Any] = []

    def add(self, arguments: Sequence[Any], expected: Any) -> None:
        for column, argument in zip(self._columns, arguments, strict=True):
            column.append(argument)
        self._expected.append(expected)

    def holds(self) -> bool:
        if all(map(operator.is_, self._expected, map(self._function, *self._columns))):
            return True
        return _all_same(self._expected, list(map(self._function, *self._columns)))


class _Attributes:
    """Most guards: attributes for which `==` asks for the same object, and so is the quickest."""

    def __init__(self) -> None:
        self._by_owner: dict[int, tuple[int, dict[str, Any]]] = {}
        self._owners: list[Any] = []
        self._getters: list[Any] = []
        self._expected: list[Any] = []

    @staticmethod
    def takes(name: str, expected: Any) -> bool:
        kind: Any = type(expected)
        is_exact = kind.__eq__ is object.__eq__ or expected is None or kind is types.MethodType
        is_empty = kind is tuple and not expected
        return (is_exact or is_empty) and expected is not NULL and "." not in name

    def add(self, owner: Any, name: str, expected: Any) -> None:
        position, contents = self._by_owner.setdefault(id(owner), (len(self._owners), {}))
        contents[name] = expected
        place = slice(position, position + 1)
        self._owners[place] = [owner]
        self._getters[place] = [operator.attrgetter(*contents)]
        self._expected[place] = [tuple(contents.values()) if len(contents) > 1 else expected]

    def holds(self) -> bool:
        return self._expected == list(map(operator.call, self._getters, self._owners))


class _Contents(_Group):
    """A tuple with the members of a container is made anew at each reading."""

    def __init__(self, function: Callable[..., Any], arity: int) -> None:
        super().__init__(function, arity)
        self._members: list[Any] = []

    def add(self, arguments: Sequence[Any], expected: Any) -> None:
        super().add(arguments, len(expected))
        self._members += expected

    def holds(self) -> bool:
        now = list(map(self._function, *self._columns))
        if list(map(len, now)) != self._expected:
            return False
        if all(map(operator.is_, self._members, chain.from_iterable(now))):
            return True
        return _all_same(self._members, list(chain.from_iterable(now)))


class Guards:
    def __init__(self) -> None:
        self.unguardable: str | None = None
        """What the body read that no guard can check, and where."""
        self.unrepeatable: str | None = None
        """Why else the trace serves only one call, such as a change that cannot be replayed."""
        self.assignments: list[tuple[Callable[[Any], None], Any]] = []
        """Setters, with the Python values that the body gave them. Each later call repeats them."""
        self._guards: list[tuple[str, Callable[[], Any], Any]] = []
        self._attributes = _Attributes()
        self._groups: dict[tuple[type[_Group], Callable[..., Any], int], _Group] = {}

    @property
    def can_hold(self) -> bool:
        return not (self.unguardable or self.unrepeatable)

    def add(self, label: str, read: Callable[[], Any], expected: Any) -> None:
        self._guards.append((label, read, expected))
        function: Callable[..., Any] = operator.call
        arguments: Sequence[Any] = (read,)
        if isinstance(read, functools.partial) and read.func in (getattr, dict.get):
            function, arguments = read.func, read.args
        if function is getattr and _Attributes.takes(arguments[1], expected):
            self._attributes.add(arguments[0], arguments[1], expected)
            return
        kind = _Contents if type(expected) is tuple and _is_new_each_time(read) else _Group
        if (key := (kind, function, len(arguments))) not in self._groups:
            self._groups[key] = kind(function, len(arguments))
        self._groups[key].add(arguments, expected)

    def hold(self) -> bool:
        """Whether all locations hold what was expected. It does not ask `can_hold`."""
        try:
            for group in self._groups.values():
                if not group.holds():
                    return False
            return self._attributes.holds()
        except Exception:  # a reader may run the user's code: let the body meet the error itself
            return False

    def what_changed(self) -> str:
        changed = (label for label, read, expected in self._guards if not is_at(read, expected))
        return next(changed, "a value")


def _is_new_each_time(read: Callable[[], Any]) -> bool:
    try:
        return read() is not read()
    except Exception:
        return False


def is_at(read: Callable[[], Any], expected: Any) -> bool:
    """Whether reading gives what is expected, without an error."""
    try:
        return same(expected, read())
    except Exception:
        return False
