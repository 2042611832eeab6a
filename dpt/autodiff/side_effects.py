"""Notices what a function changes in Python, which a compiled program cannot repeat."""

import contextlib
import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dpt.tensor.tensor import Tensor

_MOST_OBJECTS = 2000
_MOST_MEMBERS = 10_000
_NUMBERS = (int, float, complex, str, bytes, np.generic)


class PythonState:
    """The objects nearest to a function, as they are now. Tensors are left to the tracer."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.prints, self._generators = False, _global_generators()
        self._seen: dict[int, tuple[str, object, dict[str, object]]] = {}
        waiting: deque[tuple[str, object]] = deque([("", function)])
        while waiting and len(self._seen) < _MOST_OBJECTS:
            label, item = waiting.popleft()
            if id(item) not in self._seen and not isinstance(item, _NUMBERS):
                members = _members_of(item)
                self._seen[id(item)] = label, item, members
                waiting += [(_label(label, item, key), x) for key, x in members.items()]
                self.prints |= isinstance(item, types.FunctionType) and _is_printer(item)

    def what_changed(self) -> str | None:
        if _global_generators() != self._generators:
            return "draws from Python's or NumPy's generator"
        for label, item, before in self._seen.values():
            now = _members_of(item)
            for key in before.keys() | now.keys():
                if (key in before) != (key in now) or not _same(before[key], now[key]):
                    return f"changes {_label(label, item, key) or 'its own state'}"
        return None


def definition_of(function: Any) -> str:
    """Its file and line, or else its type."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _global_generators() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _members_of(item: Any) -> dict[str, object]:
    """Not those that hold a tensor or nothing: one that is put aside fails when it is read."""
    return {key: x for key, x in _all_members(item) if not (x is None or isinstance(x, Tensor))}


def _all_members(item: Any) -> Iterator[tuple[str, object]]:
    if isinstance(item, types.FunctionType):
        if not _is_library(item):
            for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # it has no value yet
                    yield name, cell.cell_contents
            yield from ((name, item.__globals__.get(name)) for name in item.__code__.co_names)
            yield "a default argument", item.__defaults__
    elif isinstance(item, functools.partial):
        yield from [("", item.func), ("an argument", item.args), ("a keyword", item.keywords)]
    elif isinstance(item, types.MethodType):
        yield from [("", item.__func__), ("self", item.__self__)]
    elif isinstance(item, types.BuiltinMethodType):
        yield "self", item.__self__
    elif isinstance(item, np.ndarray):
        yield "elements", item.flat[:_MOST_MEMBERS].tobytes()
    elif isinstance(item, dict):
        yield from ((str(id(key)), x) for key, x in list(item.items())[-_MOST_MEMBERS:])
    elif isinstance(item, list | tuple | set | deque):
        yield from ((str(i), x) for i, x in enumerate(list(item)[-_MOST_MEMBERS:]))
    elif not isinstance(item, type | types.ModuleType):
        yield from getattr(item, "__dict__", {}).items()
        yield "__call__", vars(type(item)).get("__call__")


def _label(owner: str, item: object, key: str) -> str:
    if isinstance(item, types.FunctionType | types.MethodType | functools.partial):
        return key
    return f"{owner or 'self'}.{key}" if key in getattr(item, "__dict__", ()) else owner


def _same(before: object, now: object) -> bool:
    return before is now or (isinstance(now, _NUMBERS) and repr(before) == repr(now))


def _is_library(function: types.FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in ("dpt", "numpy")


def _is_printer(function: types.FunctionType) -> bool:
    return "print" in function.__code__.co_names and not _is_library(function)
