"""The check that the locations on which a trace depends still hold what it saw."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))


def same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if isinstance(now, tuple):
        return len(before) == len(now) and _all_same(before, now)
    return isinstance(now, PLAIN) and bool(before == now)


def _all_same(before: Sequence[Any], now: Sequence[Any]) -> bool:
    return all(map(operator.is_, before, now)) or all(map(same, before, now))


class Guards:
    def __init__(self) -> None:
        self._guards: list[tuple[str, Callable[[], Any], Any]] = []
        # Nearly always the very same objects are found, which can be seen without entering Python.
        self._readers: list[Callable[[], Any]] = []
        self._objects: list[Any] = []
        self._summary_readers: list[Callable[[], Any]] = []
        self._members: list[Any] = []
        self._lengths: list[int] = []

    def add(self, label: str, read: Callable[[], Any], expected: Any) -> None:
        self._guards.append((label, read, expected))
        if type(expected) is tuple and read() is not expected:  # a container's contents
            self._summary_readers.append(read)
            self._members += expected
            self._lengths.append(len(expected))
        else:
            self._readers.append(read)
            self._objects.append(expected)

    def watch(self, label: str, read: Callable[[], Any]) -> None:
        """Expect what is there now."""
        self.add(label, read, read())

    def hold(self) -> bool:
        summaries = list(map(operator.call, self._summary_readers))
        return (
            _all_same(self._objects, list(map(operator.call, self._readers)))
            and {tuple}.issuperset(map(type, summaries))
            and list(map(len, summaries)) == self._lengths
            and _all_same(self._members, list(chain.from_iterable(summaries)))
        )

    def what_changed(self) -> str:
        return next(label for label, read, expected in self._guards if not same(expected, read()))
