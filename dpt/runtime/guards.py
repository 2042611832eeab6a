"""The places that a trace depends on, and the check that they still hold what it saw."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from dpt.runtime.usage import Access

PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))


@dataclass
class Place:
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None
    """None for the contents of a container or array, of which `read` gives a summary."""
    access: Access = Access.READ
    is_cache: bool = False
    """True for what dpt fills on first use, such as an optimizer's moments."""
    is_generator: bool = False
    """True for a source of random numbers, which matters only if the body draws from it."""
    sampled: np.ndarray | None = None
    """The array, if it is so large that `read` looks at only some of its elements."""


def same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if isinstance(now, tuple):
        return len(before) == len(now) and (
            all(map(operator.is_, before, now)) or all(map(same, before, now))
        )
    return isinstance(now, PLAIN) and bool(before == now)


class Guards:
    def __init__(self) -> None:
        self._labels: list[str] = []
        self._readers: list[Callable[[], Any]] = []
        self._expected: list[Any] = []

    def add(self, label: str, read: Callable[[], Any], expected: Any) -> None:
        self._labels.append(label)
        self._readers.append(read)
        self._expected.append(expected)

    def hold(self) -> bool:
        now = list(map(operator.call, self._readers))
        # Summaries are new objects at each read, so only they are compared in full.
        renewed = list(map(operator.is_not, self._expected, now))
        return all(map(same, compress(self._expected, renewed), compress(now, renewed)))

    def what_changed(self) -> str:
        guards = zip(self._labels, self._readers, self._expected, strict=True)
        return next(label for label, read, expected in guards if not same(expected, read()))
