"""What a call reads and writes where no Python frame will show it, as in `options.get("rate")`.

Operators come here too, as calls of their special methods. Each function returns how deeply the
callee may read what Python code returns to it, or None if that goes straight back to the caller.
"""

import collections
import functools
import io
import itertools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpt.ir.program import Value
from dpt.ir.templates import varyings_in
from dpt.ir.varying import VARYING, plain
from dpt.runtime.guards import clock, trust
from dpt.runtime.guards.footprint import Access, Depth, Footprint, is_layer
from dpt.runtime.guards.locations import MISSING, class_member, is_a, native_base, plain_attribute
from dpt.runtime.guards.trust import Trust, Unguardable, trust_in
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


class Output(Exception):
    """Nothing that the call runs bears on the result, as when it only prints or logs."""


class Takeover(Exception):
    """The call replaces the trace function, as a debugger does when it starts."""


class Calls:
    """The calls of one frame."""

    def __init__(self, footprint: Footprint, is_dpt: bool) -> None:
        self.footprint, self.is_dpt = footprint, is_dpt
        self.access = Access.READ
        """COUNT while the target of an augmented assignment is read."""
        self.gives_reading = False
        """Whether the result of the current instruction comes from the clock."""

    def special(self, name: str, owner: Any, *rest: Any) -> Depth | None:
        """A method that the interpreter finds in the owner's class."""
        method = class_member(type(owner), name)
        if is_a(method, trust.NATIVE_METHODS):
            return self._native(method, (owner, *rest), {})
        if method is MISSING and not self.is_dpt:
            self.footprint.read_absence(type(owner), name)
        return None

    def get(self, owner: Any, name: str) -> Depth | None:
        cls, footprint = type(owner), self.footprint
        if cls in VARYING and not self.is_dpt and name.startswith("_") and name != "__class__":
            footprint.misread.append(owner)  # it has some that a number lacks, such as `__array__`
        if (
            cls in trust.VALUES
            or self._is_known(owner, name, "{}.{}")
            or self._is_engines(owner, name)
        ):
            return None
        if cls is super:
            this, actual = owner.__thisclass__, owner.__self_class__
            read = functools.partial(getattr, super(this, actual), name, MISSING)
            footprint.look_up(actual, (this, name), "a base of {}", read)
            return None
        if cls is types.FrameType and name == "f_locals":
            raise Unguardable("looks into a frame's variables")
        member = class_member(cls, name)
        if type(member) is functools.cached_property and footprint.is_outside(owner):
            with mode.using(recorder=None):  # what it keeps must outlast the trace
                getattr(owner, name)
        footprint.read_attribute(owner, name, self.access)
        hook = class_member(cls, "__getattr__") if member is MISSING else MISSING
        if callable(hook) and plain_attribute(owner, name) is MISSING:
            return self.call(hook, (owner, name), {})  # it may be `dict.get`
        return None

    def _is_known(self, owner: Any, name: str, form: str) -> bool:
        return self.access is Access.READ and self.footprint.was_read(owner, name, form)

    def _is_engines(self, owner: Any, name: str) -> bool:
        """Whether the attribute is dpt's own business, which needs no guard."""
        cls = type(owner)
        if issubclass(cls, Tensor):
            is_field = hasattr(Tensor, name) or name in ("_data", "_strength")
            return is_field and (self.is_dpt or name[0] == "_")
        if not self.is_dpt or cls is types.ModuleType:
            return self.is_dpt
        if name.startswith("_") and type(method := class_member(cls, name)) is types.FunctionType:
            return trust_in(method.__module__) is not Trust.USER
        return trust_in(cls.__module__) is not Trust.USER and not self.footprint.is_outside(owner)

    def call(
        self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Depth | None:
        kind = type(function)
        if kind is types.FunctionType:
            if function in trust.LOOKUP_METHODS:
                self._look_up(function, arguments, keywords)
            return None
        if kind is types.MethodType:
            return self.call(function.__func__, (function.__self__, *arguments), keywords)
        if kind is staticmethod:
            return self.call(function.__func__, arguments, keywords)
        if kind is functools.partial:
            self.footprint.read(function.keywords, depth=Depth.MEMBERS)
            given = {**function.keywords, **keywords}
            return self.call(function.func, (*function.args, *arguments), given)
        if issubclass(kind, trust.NATIVE_BOUND):
            function, *owner = trust.unbound(function)
            return self._native(function, (*owner, *arguments), keywords)
        if issubclass(kind, type):
            is_native = _has_native_constructor(function)
            if not self.is_dpt and class_member(function, "__init__") is object.__init__:
                self.footprint.read_absence(function, "__init__")
        else:
            is_native = is_a(class_member(kind, "__call__"), trust.NATIVE_METHODS)
        return self._native(function, arguments, keywords) if is_native else None

    def _native(
        self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Depth | None:
        footprint, first = self.footprint, arguments[0] if arguments else None
        name = getattr(function, "__name__", "")
        if is_a(function, trust.NATIVE_METHODS) and arguments:
            if self._touches_a_part(name, first, arguments[1:], keywords):
                return None
            if is_a(first, io.IOBase) and name in trust.OUTPUT_METHODS:
                raise Output
        if name == "settrace":
            raise Takeover
        if function in clock.SOURCES:
            self.gives_reading = True
            return None
        if function in trust.ASKS_CLASS and not self.is_dpt and footprint.is_outside(first):
            asked = name, *map(id, arguments[1:])
            read = functools.partial(function, *arguments)
            footprint.look_up(first, asked, "the class of {}", read)
        if type(first) in VARYING and function in (type, id):
            footprint.misread += arguments[:1]
        if function in trust.READS_NO_ARGUMENT:
            return None
        if function in trust.OUTPUT or (function is open and _only_writes(*arguments, **keywords)):
            raise Output
        if is_a(function, trust.LOOKUPS) or function in trust.LOOKUP_METHODS:
            self._look_up(function, arguments, keywords)
            return None
        if function in (getattr, hasattr) and len(arguments) > 1:
            return self.get(first, arguments[1])
        if function in (setattr, delattr, len) and arguments:
            return self.special(f"__{name}__", *arguments)
        if function is vars and arguments:
            wants_parts = self.is_dpt and is_layer(first)
            (footprint.read_parts if wants_parts else footprint.read_variables)(first)
            return None
        if function in trust.ONLY_ITERATES or (name in trust.VIEWS and is_a(first, dict)):
            footprint.read(*arguments, depth=Depth.MEMBERS)
            if function is not iter or len(arguments) == 1:  # or else it calls its argument
                return None if function is next else Depth.NESTED
        trust.require_pure(function)
        if name == "seed" and all(x is None for x in arguments[1:]):
            raise Unguardable("seeds a generator by chance")
        given = [*arguments, *keywords.values()]
        is_reflective = any(map(trust.is_reflective, [function, *given]))
        depth = Depth.ATTRIBUTES if is_reflective else Depth.NESTED
        if not self.is_dpt and any(x is type or x is id for x in given):
            footprint.may_misread_any = True  # as in `map(type, sizes)`, which may come lazily
        if varyings := footprint.read(*given, depth=depth):
            natives = [x for x in given if is_a(x, (*trust.NATIVE_FUNCTIONS, np.ufunc, type))]
            if not all(map(trust.takes_varyings, [function, *natives])):
                footprint.misread += varyings
        if function is np.random.RandomState and any(type(x) is int for x in given):
            raise Output  # it draws a seed by chance, and then drops that for the given one
        return depth

    def _touches_a_part(
        self, name: str, owner: Any, rest: Sequence[Any], keywords: Mapping[str, Any]
    ) -> bool:
        """Notes the effect of a C method, if it is known to leave the rest of its object alone."""
        footprint = self.footprint
        key: Any = rest[0] if rest else MISSING
        is_container, is_array = is_a(owner, trust.CONTAINERS), is_a(owner, np.ndarray)
        if name in ("__getattribute__", "__delattr__"):
            footprint.read_attribute(owner, key, self.access)
        elif name == "__setattr__":
            if not (is_a(owner, Tensor) and hasattr(Tensor, key)):  # the tracer replays those
                footprint.write_attribute(owner, key)
        elif name in ("__len__", "__getitem__") and is_a(owner, tuple):
            footprint.read(*rest, depth=Depth.NESTED)
        elif name == "__len__":
            footprint.read_length(owner)
        elif name == "__getitem__" and (is_container or is_array):
            footprint.read_item(owner, key, self.access)
            if not is_a(owner, dict):  # an index may be an array
                footprint.read(key, depth=Depth.NESTED)
            elif is_a(owner, collections.defaultdict) and key not in owner:
                footprint.read(owner.default_factory, depth=Depth.NESTED)
        elif name in ("get", "setdefault", "__contains__") and is_a(owner, (dict, set)):
            footprint.read_item(owner, key)
        elif name in trust.MAY_VIEW and is_array and footprint.is_outside(owner):
            footprint.read(*rest, depth=Depth.NESTED)
            return not keywords and footprint.takes_view(
                owner, getattr(np.ndarray, name)(owner, *rest)
            )
        elif name == "clear" and is_container:
            footprint.clear(owner)
        elif name == "update" and is_a(owner, dict) and all(type(x) is dict for x in rest):
            footprint.read(*rest, depth=Depth.MEMBERS)
            for key in itertools.chain(*rest, keywords):
                footprint.write_item(owner, key)
        elif name == "__setitem__" and is_container and type(key) is not slice:
            footprint.write_item(owner, key)
        elif name in trust.ONLY_ADDS and is_container:
            footprint.extend(owner)
            if name in ("extend", "__iadd__"):
                footprint.read(key, depth=Depth.MEMBERS)
        else:
            return False
        return True

    def _look_up(self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        """Its result is a location. Asking first also keeps what fills a cache from being seen."""
        given = [*arguments, *named.values()]
        if any(is_a(x, Tensor) and is_a(x._data, Value) for x in given):
            raise Unguardable("passes a tensor that it computed to a cached function")
        if varyings := list(varyings_in(given, self.footprint.is_outside)):  # it would keep them
            self.footprint.misread += varyings
            arguments, named = plain(tuple(arguments)), plain(dict(named))
        key = *(x if type(x) in trust.VALUES else (id(x),) for x in given), *named
        read = functools.partial(function, *arguments, **named)
        self.footprint.mark(function, getattr(function, "__name__", "a reference"))
        with mode.using(recorder=None):  # what it keeps must outlast the trace
            self.footprint.look_up(function, key, "{}()", read)


def _has_native_constructor(cls: type) -> bool:
    """Whether C code gets the arguments of a call of the class."""
    base = native_base(cls)
    in_python = [is_a(getattr(cls, x), types.FunctionType) for x in ("__init__", "__new__")]
    ignores_them = issubclass(base, (*trust.CONTAINERS, types.SimpleNamespace)) and in_python[0]
    return base is not object and not ignores_them and not all(in_python)


def _only_writes(file: object = None, mode: str = "r", *others: object, **named: object) -> bool:
    return not {"r", "+"} & set(mode)
