"""Finds the Python values that a function can see, so that a trace of it never goes stale.

The search follows globals, closures, containers and those attributes that the code names. It runs
once per trace; each later call only reads the places that it found.
"""

import argparse
import dis
import functools
import operator
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.runtime.feeds import full_digest, sampled_digest
from dpt.tensor.tensor import Tensor

_MISSING = object()
_LARGEST_ARRAY_READ_WHOLE = 2**18
_OPAQUE_PACKAGES = {*sys.stdlib_module_names, "numpy"} - {"__main__"}
_NUMBERS = (bool, int, float, complex, str, bytes, np.generic)


@dataclass
class Place:
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None
    """None for the contents of a container or array, of which `read` gives a summary."""
    is_used: bool = True
    """False if the code loads it only to store it again, as with a count of calls."""


def same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if isinstance(now, tuple):
        return len(before) == len(now) and (
            all(map(operator.is_, before, now)) or all(map(same, before, now))
        )
    return isinstance(now, _NUMBERS) and bool(before == now)


def find_places(function: Callable[..., Any], arguments: Iterable[object]) -> list[Place]:
    search = _Search(function)
    known = -1
    while known != len(search.names):  # code found late may name attributes of objects found early
        known = len(search.names)
        search.restart()
        search.visit(function, "the function")
        for argument in arguments:
            search.visit(argument, f"the {type(argument).__name__} argument")
        search.finish()
    return search.places


class _Search:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.names = {"__call__", "__getitem__", "__iter__", "__getattr__"}
        self._own_packages = {_package_of(function)}
        self._codes: set[types.CodeType] = set()
        self._uses: Counter[str] = Counter()
        """For each name, how many more times the code loads it than stores it."""
        self.restart()

    def restart(self) -> None:
        self.places: list[Place] = []
        self._seen: dict[object, object] = {}
        self._queue: list[tuple[Any, str]] = []

    def visit(self, item: Any, label: str) -> None:
        if not isinstance(item, (*_NUMBERS, Tensor)) and id(item) not in self._seen:
            self._seen[id(item)] = item
            self._queue.append((item, label))

    def finish(self) -> None:
        for item, label in self._queue:
            self._look_into(item, label)

    def _look_into(self, item: Any, label: str) -> None:
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            digest = full_digest if item.nbytes <= _LARGEST_ARRAY_READ_WHOLE else sampled_digest
            self.places.append(Place(label, functools.partial(digest, item)))
        elif isinstance(item, dict):
            self.places.append(Place(label, lambda: (*item, *item.values())))
            for key, part in item.items():
                self.visit(part, f"{label}[{key!r}]")
        elif isinstance(item, list | tuple | set):
            if not isinstance(item, tuple):
                self.places.append(Place(label, functools.partial(tuple, item)))
            for position, part in enumerate(item):
                self.visit(part, f"{label}[{position}]")
        elif isinstance(item, types.FunctionType):
            self._look_into_function(item)
        elif isinstance(item, types.MethodType | functools.partial | property | staticmethod):
            for name in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self.visit(getattr(item, name, None), label)
        elif isinstance(item, types.ModuleType | type):
            if self._is_users(item):
                self._look_into_attributes(item, label)
        elif wrapped := getattr(item, "__dict__", {}).get("__wrapped__"):
            self.visit(wrapped, label)
        else:
            self._look_into_instance(item, label)

    def _look_into_instance(self, item: object, label: str) -> None:
        classes = [cls for cls in type(item).__mro__ if _package_of(cls) not in _OPAQUE_PACKAGES]
        is_settings = isinstance(item, types.SimpleNamespace | argparse.Namespace)
        if is_ours := _is_ours(item):
            self._own_packages.add(_package_of(type(item)))
        elif not is_settings and not any(map(self._is_users, classes)):
            return
        attributes = getattr(item, "__dict__", {})
        if is_ours:  # dpt reaches children and options by iterating, not by name
            self.places.append(Place(label, functools.partial(len, attributes)))
            self.names.update(key for key in attributes if key[0] != "_")
        self._look_into_attributes(item, label)
        for cls in classes:
            for name in self.names & vars(cls).keys():
                member = vars(cls)[name]
                if isinstance(member, types.MemberDescriptorType) or (
                    isinstance(member, _NUMBERS) and name not in attributes
                ):
                    self._watch_attribute(item, name, label)
                else:
                    self.visit(getattr(member, "__func__", member), f"{label}.{name}")

    def _look_into_attributes(self, owner: object, label: str) -> None:
        for name in sorted(self.names & getattr(owner, "__dict__", {}).keys()):
            member = vars(owner)[name]
            if isinstance(owner, type) and hasattr(member, "__get__"):
                self.visit(getattr(member, "__func__", member), f"{label}.{name}")
            else:
                self._watch_attribute(owner, name, label)

    def _look_into_function(self, function: types.FunctionType) -> None:
        self.visit(vars(function).get("__wrapped__"), function.__name__)
        is_users = self._is_users(function)
        if not is_users and _package_of(function) != "dpt":
            return
        names = self._read_code(function.__code__)
        if not is_users:
            return
        for name in sorted(names & function.__globals__.keys()):
            read = functools.partial(function.__globals__.get, name, _MISSING)
            self._watch(name, name, read, functools.partial(function.__globals__.__setitem__, name))
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            write = functools.partial(setattr, cell, "cell_contents")
            self._watch(name, name, functools.partial(_contents, cell), write)
        self.visit(function.__defaults__, f"a default of {function.__name__}")
        self.visit(function.__kwdefaults__, f"a default of {function.__name__}")

    def _read_code(self, code: types.CodeType) -> set[str]:
        """Note the names that the code uses. Returns those that are globals."""
        names = set(_globals_of(code))
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                names |= self._read_code(constant)
        if code not in self._codes:
            self._codes.add(code)
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            self._uses.update(_net_loads(code))
        return names

    def _watch_attribute(self, owner: object, name: str, label: str) -> None:
        read = functools.partial(getattr, owner, name, _MISSING)
        self._watch(f"{label}.{name}", name, read, functools.partial(setattr, owner, name))

    def _watch(
        self, label: str, name: str, read: Callable[[], Any], write: Callable[[Any], None]
    ) -> None:
        self.places.append(Place(label, read, write, self._uses[name] > 0))
        self.visit(read(), label)

    def _is_users(self, item: object) -> bool:
        package = _package_of(item)
        if package == "dpt" or package in _OPAQUE_PACKAGES:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._own_packages or "-packages/" not in file


@functools.lru_cache(maxsize=4096)
def _globals_of(code: types.CodeType) -> list[str]:
    return [i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")]


@functools.lru_cache(maxsize=4096)
def _net_loads(code: types.CodeType) -> dict[str, int]:
    loads: Counter[str] = Counter()
    for instruction in dis.get_instructions(code):
        action, _, kind = instruction.opname.partition("_")
        if action in ("LOAD", "STORE") and kind in ("GLOBAL", "DEREF", "ATTR"):
            loads[instruction.argval] += 1 if action == "LOAD" else -1
    return dict(loads)


def _is_ours(item: object) -> bool:
    return any(_package_of(cls) == "dpt" for cls in type(item).__mro__)


def _package_of(item: object) -> str:
    if isinstance(item, types.FunctionType):  # __module__ may have been copied by functools.wraps
        module = item.__globals__.get("__name__")
    elif isinstance(item, types.ModuleType):
        module = item.__name__
    else:
        module = getattr(item, "__module__", None)
    return (module or "").partition(".")[0]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
