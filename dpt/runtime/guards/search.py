"""Finds the Python values that a function depends on, so that a trace of it never goes stale.

The search follows the paths that the code spells out, such as `self.options["rate"]`, and watches
each link. What lies at a path's end has escaped: any code may get hold of it. So an escaped
container is watched whole, and the loose paths, whose start is unknown, are tried on every escaped
object. The search runs once per trace; each later call only reads the locations that it found.
"""

import builtins
import inspect
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np

from dpt.runtime.guards import locations
from dpt.runtime.guards.bytecode import Access, Key, Path, Use, uses_of
from dpt.runtime.guards.checks import PLAIN
from dpt.runtime.guards.introspection import (
    MISSING,
    code_behind,
    contents_of,
    generator_of,
    is_part,
    package_of,
    wrapped_by,
)
from dpt.runtime.guards.locations import Location
from dpt.tensor.tensor import Tensor

_OPAQUE_PACKAGES = {*sys.stdlib_module_names, "numpy"} - {"__main__"}
_MAPPINGS = (dict, UserDict, ChainMap, types.MappingProxyType)
_COLLECTIONS = (list, set, deque, UserList)
_ONLY_ADDS = ("append", "extend", "add")
_REFLECTION = {"getattr", "hasattr", "vars", "asdict", "astuple", "attrgetter", "__dict__"}
_NOT_OPERATORS = {"__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__setattr__"}


def find_locations(
    function: Callable[..., Any], first: object, others: Iterable[object]
) -> list[Location]:
    """`first` is the first argument, such as `self`, or None. `others` are the other objects."""
    search = _Search(package_of(function))
    search.call(function, first, "")
    for argument in others:
        search.escape(argument, f"the {type(argument).__name__} argument")
    search.finish()
    return list(search.found.values())


class _Search:
    def __init__(self, package: str) -> None:
        self.found: dict[Hashable, Location] = {}
        self._own_packages = {package}
        self._seen: dict[Hashable, object] = {}
        self._pending: deque[Callable[[], None]] = deque()
        self._escaped: list[tuple[object, str]] = []
        self._loose: dict[tuple[Path, Access], None] = {}
        self._reflects = False
        """Whether the code may reach attributes that it does not name."""

    def finish(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def _is_new(self, purpose: str, *items: object) -> bool:
        key = purpose, *map(id, items)
        is_new = key not in self._seen
        self._seen[key] = items  # kept alive, so that the ids stay theirs
        return is_new

    def escape(self, item: object, label: str, is_cache: bool = False) -> None:
        is_inert = item is MISSING or isinstance(item, (*PLAIN, Tensor))
        if not is_inert and self._is_new("escape", item):
            self._pending.append(partial(self._look_into, item, label, is_cache))

    def _look_into(self, item: Any, label: str, is_cache: bool) -> None:
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            self.found[id(item)] = locations.of_array(label, item)
        elif isinstance(item, _MAPPINGS):
            self.found[id(item)] = locations.of_contents(label, item, is_cache)
            for key, part in item.items():
                is_short = isinstance(key, PLAIN)  # to print a tensor would read all of it
                self.escape(part, f"{label}[{repr(key) if is_short else '...'}]")
        elif isinstance(item, (*_COLLECTIONS, tuple)):
            if not isinstance(item, tuple):
                self.found[id(item)] = locations.of_contents(label, item, is_cache)
            for position, part in enumerate(item):
                self.escape(part, f"{label}[{position}]")
                if is_cache and hasattr(part, "optimize_attr"):  # an optimizer's parameter
                    rate = Key("learning_rate")
                    self._follow(
                        part.optimize_attr, f"{part.name}.optimize_attr", (rate,), Access.READ
                    )
                    self._follow_attribute(part, part.name, "regularizer", (), Access.READ)
        elif generator := generator_of(item):
            self.found[id(generator)] = locations.of_generator(label, generator)
        elif isinstance(item, types.BuiltinMethodType):
            self.escape(item.__self__, label)
        elif isinstance(item, partial):
            self.escape((item.func, item.args, item.keywords), label)
        if isinstance(item, types.FunctionType | types.MethodType) or wrapped_by(item):
            self.call(item, None, label)
        elif isinstance(item, types.ModuleType | type):
            if self._is_users(item):
                self._let_loose_paths_reach(item, label)
                self._follow_if_present(item, label, ("__init__",), Access.READ)
        elif hasattr(item, "__dict__") or self._is_users(type(item)):
            self._look_into_instance(item, label)

    def _look_into_instance(self, item: object, label: str) -> None:
        classes = type(item).__mro__
        if ours := [cls for cls in classes if package_of(cls) == "dpt"]:
            self._own_packages.add(package_of(type(item)))
            attributes = getattr(item, "__dict__", {})
            self.found[id(attributes), len] = locations.of_length(label, attributes)
            has_options = len(ours) > 1  # more than a bare Layer
            for name, member in list(attributes.items()):  # dpt reaches these by iterating
                if is_part(member) or (has_options and name[0] != "_"):
                    self._follow(item, label, (name,), Access.READ)
        self._let_loose_paths_reach(item, label)
        for cls in filter(self._is_readable, classes):
            for name, member in vars(cls).items():
                if name.startswith("__") and name not in _NOT_OPERATORS and callable(member):
                    self._follow(item, label, (name,), Access.READ)

    def _let_loose_paths_reach(self, item: object, label: str) -> None:
        self._escaped.append((item, label))
        for path, access in list(self._loose):
            self._follow_if_present(item, label, path, access)
        if self._reflects:
            self._watch_every_attribute(item, label)

    def _add_loose(self, path: Path, access: Access) -> None:
        """Any link may be the first to lie on an escaped object."""
        for tail in (path[i:] for i, link in enumerate(path) if isinstance(link, str)):
            if (tail, access) not in self._loose:
                self._loose[tail, access] = None
                for item, label in self._escaped:
                    self._pending.append(
                        partial(self._follow_if_present, item, label, tail, access)
                    )

    def _watch_every_attribute(self, item: object, label: str) -> None:
        attributes = getattr(item, "__dict__", {})
        self.found[id(attributes), len] = locations.of_length(label, attributes)
        inherited = [
            name for cls in type(item).__mro__ if self._is_users(cls) for name in vars(cls)
        ]
        for name in (*attributes, *inherited):
            if not name.startswith("__"):
                self._follow(item, label, (name,), Access.READ)

    def _follow_if_present(self, owner: object, label: str, path: Path, access: Access) -> None:
        name = str(path[0])
        if name == "__init__" and not isinstance(owner, type):
            return
        if inspect.getattr_static(owner, name, MISSING) is not MISSING or (
            hasattr(type(owner), "__getattr__") and not self._is_readable(type(owner))
        ):
            self._follow(owner, label, path, access)

    def _follow(self, owner: Any, label: str, path: Path, access: Access) -> None:
        if not path:
            self.escape(owner, label)
        elif owner is MISSING or isinstance(owner, (*PLAIN, Tensor)):
            self._add_loose(path, access)  # the body may put an object here first
        elif isinstance(path[0], str):
            self._follow_attribute(owner, label, path[0], path[1:], access)
        elif type(owner) is dict:
            location = locations.of_key(f"{label}[{path[0].value!r}]", owner, path[0].value)
            self._pass_through((id(owner), path[0]), location, path[1:], access)
        elif type(owner) in (list, tuple) and type(index := path[0].value) is int:
            location = locations.of_index(f"{label}[{index}]", owner, index)
            self._pass_through((id(owner), path[0]), location, path[1:], access)
        else:
            self.escape(owner, label)
            self._add_loose(path, access)

    def _follow_attribute(
        self, owner: Any, label: str, name: str, rest: Path, access: Access
    ) -> None:
        if isinstance(owner, types.ModuleType | type) and not self._is_users(owner):
            if owner is np and name == "random":
                self.escape(np.random, f"{label}.random")
            elif generator_of(owner):
                self.escape(owner, label)
            return
        member = inspect.getattr_static(owner, name, MISSING)
        is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
        if name == "__len__" and isinstance(owner, (*_COLLECTIONS, tuple, dict, np.ndarray)):
            self.found[id(owner), len] = locations.of_length(f"len({label})", owner)
        elif name in _ONLY_ADDS and isinstance(owner, _COLLECTIONS):
            return
        elif not is_own and (code := code_behind(member)):
            bound = None if isinstance(owner, type) else owner
            self.call(code, None if isinstance(member, staticmethod) else bound, label)
            if isinstance(member, classmethod):
                self.escape(owner if bound is None else type(owner), label)
            self._add_loose(rest, access)
        elif location := locations.of_attribute(f"{label}.{name}", owner, name, member):
            self._pass_through((id(owner), name), location, rest, access)
        else:
            self.escape(owner, label)
            self._add_loose(rest, access)

    def _pass_through(self, key: Hashable, location: Location, rest: Path, access: Access) -> None:
        location.access = Access.READ if rest else access
        location.access = max(location.access, self.found.get(key, location).access)
        self.found[key] = location
        if rest:
            self._follow(location.read(), location.label, rest, access)
        elif access is Access.READ:
            self.escape(location.read(), location.label, location.is_cache)

    def call(self, function: Any, first: object, label: str) -> None:
        """Look into a callable, whose first argument is `first` if that is not None."""
        if function is not None and self._is_new("call", function, first):
            self._pending.append(partial(self._look_into_call, function, first, label))

    def _look_into_call(self, function: Any, first: object, label: str) -> None:
        is_function = isinstance(function, types.FunctionType)
        if isinstance(function, types.MethodType):
            self.escape(first, label)
            self.call(function.__func__, function.__self__, type(function.__self__).__name__)
        elif is_function and self._is_readable(function):
            self._look_into_function(function, first, label)
        elif wrapped := wrapped_by(function):
            self.call(wrapped, first, label)
        else:
            self.escape(first, label or "the first argument")
            self.escape(None if is_function else function, label or type(function).__name__)

    def _look_into_function(self, function: types.FunctionType, first: object, label: str) -> None:
        code, uses = function.__code__, uses_of(function.__code__)
        is_users = self._is_users(function)
        own = code.co_varnames[0] if code.co_argcount and first is not None else None
        if Use("local", own or "", (), Access.SET) in uses:
            own = None
        label = label or own or f"an argument of {function.__name__}"
        if own is None or (not is_users and hasattr(type(first), "named_children")):
            self.escape(first, label)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if "super" in code.co_names and "__class__" in cells:
            cls = contents_of(cells.pop("__class__"))
            for base in (type(first) if isinstance(first, cls) else cls).__mro__:
                for name in vars(base).keys() & set(code.co_names):
                    self.call(code_behind(vars(base)[name]), first, label)
        for scope, name, path, access in uses:
            if is_users and _REFLECTION & {name, *path}:
                self._reflect()
            if scope == "local" and name == own:
                self._follow(first, label, path, access)
            elif scope == "local" and name in cells and is_users:
                self._pass_through(
                    id(cells[name]), locations.of_cell(name, cells[name]), path, access
                )
            elif scope == "global":
                names = function.__globals__
                if is_users and (name in names or name not in vars(builtins)):
                    location = locations.of_key(name, names, name)
                    self._pass_through((id(names), Key(name)), location, path, access)
            elif scope == "module":
                self.escape(sys.modules.get(name), name)
            elif is_users and (code.co_name, access, len(path)) != ("__init__", Access.SET, 1):
                self._add_loose(path, access)  # what __init__ sets is on a new object
        if is_users:
            defaults = function.__defaults__, *(function.__kwdefaults__ or {}).values()
            self.escape(defaults, f"a default of {function.__name__}")
        elif code.co_name in ("train", "eval"):  # they set the flag of each sublayer by name
            self._add_loose(("training",), Access.SET)

    def _reflect(self) -> None:
        if not self._reflects:
            self._reflects = True
            for item, label in self._escaped:
                self._pending.append(partial(self._watch_every_attribute, item, label))

    def _is_readable(self, item: object) -> bool:
        return package_of(item) == "dpt" or self._is_users(item)

    def _is_users(self, item: object) -> bool:
        package = package_of(item)
        if package == "dpt" or package in _OPAQUE_PACKAGES:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._own_packages or "-packages/" not in file
