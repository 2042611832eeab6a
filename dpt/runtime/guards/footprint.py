"""What a body reads from and writes to the objects that were there before it ran.

Such an object is *outside*. Modules and classes are, and any other object becomes known as
one when the body gets it from an outside location. What the body made itself needs no guard.
"""

import array
import copy
import enum
import functools
import gc
import io
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from dpt.ir.varying import VARYING, Varying
from dpt.runtime.guards import clock, locations, trust
from dpt.runtime.guards.checks import is_at, same
from dpt.runtime.guards.frames import contents_of
from dpt.runtime.guards.locations import MISSING, Location, class_member, is_a, native_base
from dpt.runtime.guards.trust import Trust, Unguardable, trust_in
from dpt.tensor.foreign import is_foreign
from dpt.tensor.tensor import Tensor

_ARRAYS = (np.ndarray, np.void, bytearray, memoryview, array.array)
_NAMESPACES = (type, types.ModuleType)
_IS_IMMUTABLE_TYPE = 1 << 8


class Access(enum.Enum):
    READ = enum.auto()
    SET = enum.auto()
    COUNT = enum.auto()
    """The reading half of an augmented assignment, such as `calls += 1`."""


class Depth(enum.IntEnum):
    """How much of an object is read by code that is not observed."""

    MEMBERS = 1
    NESTED = 2
    """The members of its members too. Attributes are left to the objects' own methods."""
    ATTRIBUTES = 3


class Footprint:
    def __init__(self, is_trial: bool = False) -> None:
        self.is_trial = is_trial
        """Whether `undo` may be called."""
        self.locations: dict[tuple[int, Any, str], Location] = {}
        self.caches: set[int] = set()
        """The ids of dicts that dpt fills on first use, such as an optimizer's moments."""
        self.own_classes: set[str] = set()
        """The qualified names of classes that the body defines."""
        self.readings = clock.Readings()
        self.misread: list[Varying] = []
        """Sizes that went to code which might tell them from plain numbers."""
        self.may_misread_any = False
        """As after a TypeError, even one that was caught, which such a size may have caused."""
        self._elements: list[tuple[np.ndarray, np.ndarray]] = []
        """In a trial, the arrays that C code could write to, each with a copy."""
        self._outside: dict[int, tuple[object, str]] = {}
        self._counts: dict[int, Location] = {}
        self._taken_whole: set[int] = set()
        """Containers that were extended or cleared, so that an item is no location of its own."""
        self._as_found: dict[int, tuple[Any, ...]] = {}
        self._viewed: dict[int, tuple[object, str]] = {}
        self._lent: dict[int, object] = {}
        self._depths: dict[int, Depth] = {}

    def is_outside(self, item: Any) -> bool:
        if id(item) in self._outside:
            return True
        if issubclass(type(item), _NAMESPACES):
            return not (is_a(item, type) and item.__qualname__ in self.own_classes)
        return bool(self._viewed) and is_a(item, np.ndarray) and id(_owner_of(item)) in self._viewed

    def label_of(self, item: Any) -> str:
        if is_a(item, _NAMESPACES):
            return str(locations.plain_attribute(item, "__name__"))
        known = self._outside.get(id(item)) or self._viewed.get(id(_owner_of(item)))
        return known[1] if known else f"a {type(item).__name__}"

    def mark(self, item: object, label: str) -> None:
        """Note that it is outside."""
        if type(item) not in trust.VALUES and id(item) not in self._outside and item is not MISSING:
            self._outside[id(item)] = item, label  # kept alive, so that the id stays its own
            if is_a(item, trust.WRAPPERS):
                for part in gc.get_referents(item):
                    self.mark(part, label)

    def lend(self, item: Any) -> None:
        """The engine is given an outside object, and may call the user's code that it holds."""
        if id(item) in self._lent or is_a(item, (Tensor, types.ModuleType, *trust.CONTAINERS)):
            return
        self._lent[id(item)], label = item, self.label_of(item)
        if is_a(item, type):
            for name in _users_members(item):
                self.read_attribute(item, name)
        elif is_a(item, types.FunctionType):
            for cell in item.__closure__ or ():
                self.mark(contents_of(cell), label)
        elif is_a(variables := locations.plain_attribute(item, "__dict__"), dict):
            for name, member in list(variables.items()):
                self.mark(member, f"{label}.{name}")

    def _locate(self, owner: Any, name: Any, form: str, read: Callable[[], Any]) -> Location:
        """`form` says what kind of location it is, and makes a label of the owner and the name."""
        if (key := (id(owner), name, form)) not in self.locations:
            label = form.format(self.label_of(owner), name)
            self.locations[key] = Location(owner, name, label, read, read())
        return self.locations[key]

    def touch(
        self, owner: Any, name: Any, form: str, read: Callable[[], Any], access: Access
    ) -> Location:
        location = self._locate(owner, name, form, read)
        if access is Access.SET:
            location.is_set |= not location.is_counting
            location.is_counting = False
        elif access is Access.COUNT and _is_count(location.before):
            location.is_counting = True
            self._counts[id(location)] = location
        elif not location.is_set:
            location.is_read = True
            self.mark(location.before, location.label)
            for count in self._counts.values():  # it may be one under another name
                if count.name == name or (count.owner is owner and is_a(owner, list)):
                    count.is_read |= not count.is_set and count.read() is read()
        return location

    def was_read(self, owner: Any, name: str, form: str) -> bool:
        """Whether reading it again has nothing to add, as in a loop's later turns."""
        location = self.locations.get((id(owner), name, form))
        return location is not None and location.is_read and location.before is not MISSING

    def look_up(self, owner: Any, name: Any, form: str, read: Callable[[], Any]) -> Any:
        return self.touch(owner, name, form, read, Access.READ).before

    def read_attribute(self, owner: Any, name: str, access: Access = Access.READ) -> None:
        """Code that gives the attribute, such as a property's, is observed when it runs."""
        if (id(owner), name, "{}.{}") in self.locations:  # the common case, made quick
            self.touch(owner, name, "{}.{}", self.locations[id(owner), name, "{}.{}"].read, access)
            return
        cls = type(owner)
        member = class_member(cls, name)
        is_class = is_a(owner, type)
        if is_class and _is_computed(own := class_member(owner, name)):
            self._read_member(owner, name, own)
        elif not self.is_outside(owner) or _is_computed(member):
            if not cls.__flags__ & _IS_IMMUTABLE_TYPE:
                self._read_member(cls, name, member)
            if self.is_outside(owner) and not hasattr(member, "__set__"):
                self.read_item(self.read_variables(owner), name, access)
        elif name == "__dict__":
            self.read_variables(owner)
        elif not _is_fixed(owner, member):
            read = locations.attribute_reader(owner, name)
            if is_a(member, trust.NATIVE_FIELDS) and not same(read(), read()):  # an array's T
                if not self.takes_view(owner, read()):
                    self.read(owner, depth=Depth.NESTED)
            else:
                self.touch(owner, name, "{}.{}", read, access)

    def _read_member(self, cls: type, name: str, member: object) -> None:
        if type(member) in (types.FunctionType, property) or member is MISSING:
            read = locations.attribute_reader(cls, name)
        else:
            read = functools.partial(class_member, cls, name)
        self.look_up(cls, name, "{}.{!s}", read)

    def read_absence(self, cls: type, name: str) -> None:
        """The class has no such special method, but may be given one."""
        if not cls.__flags__ & _IS_IMMUTABLE_TYPE:
            self._read_member(cls, name, MISSING)

    def write_attribute(self, owner: Any, name: str) -> None:
        member = class_member(type(owner), name)
        if _is_computed(member) and hasattr(member, "__set__"):
            self._read_member(type(owner), name, member)
        elif self.is_outside(owner):
            read = locations.attribute_reader(owner, name)
            location = self.touch(owner, name, "{}.{}", read, Access.SET)
            location.write = locations.attribute_writer(owner, name)

    def read_function(self, function: types.FunctionType, is_dpt: bool) -> None:
        """For an outside function that is called."""
        self.mark(function, function.__qualname__)
        for name in ("__defaults__", "__kwdefaults__", "__code__") if not is_dpt else ():
            if getattr(function, name):
                self.read_attribute(function, name)
        self.read(function.__kwdefaults__, depth=Depth.MEMBERS)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__":
                self.mark(cell, name)

    def read_special_methods(self, owner: Any, function: types.FunctionType) -> None:
        """The interpreter finds methods such as `__call__` with no instruction to show it."""
        cls = owner if is_a(owner, type) and function.__name__ == "__new__" else type(owner)
        for base in cls.__mro__:
            if not base.__flags__ & _IS_IMMUTABLE_TYPE:
                for name, member in base.__dict__.items():
                    if name.startswith("__") and (member is function or name == function.__name__):
                        self._read_member(cls, name, class_member(cls, name))

    def read_variables(self, owner: object) -> Any:
        """`vars(owner)`."""
        read = functools.partial(locations.plain_attribute, owner, "__dict__")
        if not self.is_outside(owner):
            pass
        elif is_a(owner, type):
            self.mark(read(), f"vars({self.label_of(owner)})")
        else:
            self.look_up(owner, "__dict__", "vars({})", read)
        return read()

    def read_parts(self, layer: object) -> None:
        """What dpt wants of a layer's variables: its sublayers, parameters and buffers."""
        if self.is_outside(layer) and (id(layer), None, "{}") not in self.locations:
            variables = vars(layer)
            self.look_up(layer, None, "{}", functools.partial(tuple, variables))
            for name, member in list(variables.items()):
                if _is_part(member):
                    self.read_attribute(layer, name)
                elif member is None and name[0] != "_":
                    has_part = functools.partial(_has_part, variables, name)
                    self.look_up(layer, name, "the kind of {}.{}", has_part)

    def read_item(self, container: Any, key: Any, access: Access = Access.READ) -> None:
        if not self.is_outside(container) or container is MISSING:
            return
        if is_a(container, np.ndarray) and _is_index(key) and not container.dtype.hasobject:
            if not self.takes_view(container, np.ndarray.__getitem__(container, key)):
                read = functools.partial(locations.summary_of, container, copy.deepcopy(key))
                self.look_up(container, object(), "{}", read)
        elif self._has_location(container, key):
            self.touch(container, key, "{}[{!r}]", locations.item_reader(container, key), access)
        else:
            self.read(container, depth=Depth.MEMBERS)

    def takes_view(self, array: Any, result: Any) -> bool:
        """If it is one, it counts as outside, and its elements are guarded once they are read."""
        if not (is_a(array, np.ndarray) and is_a(result, np.ndarray)):
            return False
        if is_view := (owner := _owner_of(array)) is _owner_of(result):
            self._viewed[id(owner)] = owner, self.label_of(array)
            self.read_attribute(array, "shape")
        return is_view

    def write_item(self, container: Any, key: Any) -> None:
        if self.is_outside(container) and self._has_location(container, key):
            if id(container) not in self._as_found:
                whole = self.locations.get((id(container), None, "{0}"))
                found = whole.before if whole else locations.members_of(container)
                self._as_found[id(container)] = found
            read = locations.item_reader(container, key)
            location = self.touch(container, key, "{}[{!r}]", read, Access.SET)
            location.write = locations.item_writer(container, key)
        else:  # a change is found by comparing
            self.read(container, depth=Depth.MEMBERS)

    def _has_location(self, container: Any, key: Any) -> bool:
        if id(container) in self._taken_whole:
            return False
        if is_a(container, (dict, set)):
            return _is_plain(key)
        is_indexed = is_a(container, list) and type(key) is int
        size = list.__len__(container) if is_indexed else 0
        return is_indexed and -size <= key < size

    def read_length(self, container: Any) -> None:
        if id(container) in self._taken_whole:
            self.read(container, depth=Depth.MEMBERS)
        elif self.is_outside(container):
            length = class_member(native_base(type(container)), "__len__")
            self.look_up(container, None, "len({})", functools.partial(length, container))

    def extend(self, container: object) -> None:
        """What is added to a log is not replayed, and does not matter unless the log is read."""
        if self.is_outside(container):
            self._taken_whole.add(id(container))
            self._locate(container, None, "{0}", locations.members_reader(container))

    def clear(self, container: object) -> None:
        if self.is_outside(container):
            self._taken_whole.add(id(container))
            read = locations.members_reader(container)
            location = self.touch(container, None, "{0}", read, Access.SET)
            location.write = functools.partial(locations.set_members, container)

    def settle(self) -> None:
        """At the end. A container that was read whole and is as it was found needs one guard."""
        for identity, found in self._as_found.items():
            if whole := self.locations.get((identity, None, "{0}")):
                is_restored = whole.is_read and same(found, whole.read())
                if is_restored or whole.is_set:
                    whole.before = found
                    for location in self.locations.values():
                        if location.owner is whole.owner and location is not whole:
                            location.is_read &= not is_restored
                            location.is_set, location.write = False, None

    def undo(self) -> None:
        """Put back what the body changed, as far as is known, so that it can run again."""
        for target, elements in reversed(self._elements):
            if target.tobytes() != elements.tobytes():
                target[...] = elements
        for (_, _, form), location in reversed(self.locations.items()):
            owner, before = location.owner, location.before
            is_whole = form == "{0}" and is_a(owner, trust.CONTAINERS)
            is_changeable = is_whole or location.write or location.is_new_key
            if not is_changeable or is_at(location.read, before):
                continue
            if is_whole:
                locations.set_members(owner, before)
            elif before is MISSING:
                locations.remove(owner, location.name, is_attribute=form == "{}.{}")
            elif location.write:
                location.write(before)

    def read(self, *items: Any, depth: Depth) -> list[Varying]:
        """Note that code which is not observed is given these. Returns the Varyings in them."""
        pending, seen, varyings = list(items), {}, []
        while pending:
            item = pending.pop()
            if id(item) in self.readings.by_id:
                raise clock.misuse()
            if type(item) in VARYING:
                varyings.append(item)
            if type(item) in trust.VALUES or issubclass(type(item), Tensor) or id(item) in seen:
                continue
            seen[id(item)] = item
            is_outside = self.is_outside(item)
            if is_outside and self._depths.get(id(item), 0) < depth:
                self._depths[id(item)] = depth
                pending += self._read_one(item, is_outside, depth)
            elif not is_outside and depth > Depth.MEMBERS:
                pending += self._read_one(item, is_outside, depth)
        return varyings

    def _read_one(self, item: Any, is_outside: bool, depth: Depth) -> list[Any]:
        """Returns what else is read through it."""
        base, label = native_base(type(item)), self.label_of(item)
        parts: list[Any] = []
        if base is types.SimpleNamespace or depth is Depth.ATTRIBUTES:
            parts += self._read_attributes(item)
        if is_a(item, _ARRAYS) or is_foreign(item):
            if is_outside:
                read = functools.partial(locations.summary_of, item)
                parts += self._read_members(item, read)
                if self.is_trial and is_a(item, np.ndarray) and item.flags.writeable:
                    self._elements.append((np.asarray(item), np.array(item)))
        elif is_a(item, trust.CONTAINERS):
            if is_outside:
                self._read_members(item, locations.members_reader(item))
            if depth > Depth.MEMBERS:
                parts += locations.members_of(item)
        elif is_a(item, trust.WRAPPERS):
            if is_a(item, trust.NATIVE_BOUND) and depth > Depth.MEMBERS:
                trust.require_pure(trust.unbound(item)[0])
            if depth > Depth.MEMBERS or not is_a(item, tuple | frozenset):
                parts += gc.get_referents(item)
        elif is_a(item, type):
            trust.require_pure(item)
        elif is_a(item, BaseException) and is_outside:
            self.read_attribute(item, "args")
            parts += item.args
        elif base in (object, types.SimpleNamespace) or is_a(item, trust.STATELESS):
            pass
        elif is_outside:
            if hasattr(base, "__next__"):
                raise Unguardable(f"advances the iterator {label}")
            if base.__module__.startswith(("_random", "numpy.random")):
                raise Unguardable("draws a random number that is not dpt's")
            raise Unguardable(f"uses {label}, a {base.__name__} whose state is hidden")
        elif (callable(item) and not trust.is_pure(item)) or is_a(item, trust.LOOKUPS):
            raise Unguardable(f"passes {label} to code that is not Python")
        elif not is_a(item, (types.GeneratorType, io.IOBase)):  # such as a `zip` of outside lists
            parts += gc.get_referents(item)
        return parts

    def _read_members(self, container: Any, read: Callable[[], Any]) -> tuple[Any, ...]:
        label = self.label_of(container)
        if (id(container), None, "{0}") not in self.locations and is_a(container, dict):
            for key, member in dict.items(container):
                self.mark(member, f"{label}[{key!r}]" if type(key) in trust.VALUES else label)
        for count in self._counts.values():
            is_alias = is_a(container, dict) and dict.get(container, count.name) is count.read()
            count.is_read |= not count.is_set and (count.owner is container or is_alias)
        return self.look_up(container, None, "{0}", read)

    def _read_attributes(self, item: Any) -> list[Any]:
        if is_a(item, types.ModuleType):
            if trust_in(item.__name__) is Trust.USER:
                raise Unguardable(f"passes the module {item.__name__} to code that is not Python")
            return []
        cls = item if is_a(item, type) else type(item)
        names = _users_members(cls)
        for name in names:
            self.read_attribute(item, name)
        parts = [locations.plain_attribute(item, name) for name in names]
        return parts if item is cls else [*parts, self.read_variables(item)]


def _owner_of(array: Any) -> Any:
    """The array that owns its memory."""
    while is_a(array, np.ndarray) and is_a(array.base, np.ndarray):
        array = array.base
    return array


def _users_members(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if trust_in(base.__module__) is Trust.USER
        for name, member in vars(base).items()
        if not name.startswith("__") and not _is_computed(member)
    ]


def _is_fixed(owner: Any, member: object) -> bool:
    """Whether nothing can be assigned in the member's place, as for `dict.get`."""
    cls = owner if is_a(owner, type) else type(owner)
    is_closed = cls is owner or (not cls.__dictoffset__ and is_a(member, trust.NATIVE_METHODS))
    return is_closed and bool(cls.__flags__ & _IS_IMMUTABLE_TYPE)


def _is_computed(member: object) -> bool:
    """Whether a class's member runs Python code when it is looked up."""
    getter = class_member(type(member), "__get__")
    return is_a(member, property) or type(getter) is types.FunctionType


def _is_count(item: object) -> bool:
    return type(item) in trust.VALUES or is_a(item, np.generic)


def _is_plain(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain, key))
    return _is_count(key) or is_a(key, (type, enum.Enum, np.dtype))


def _is_index(key: Any) -> bool:
    if type(key) is slice:
        key = key.start, key.stop, key.step
    if type(key) in (tuple, list):
        return all(map(_is_index, key))
    return _is_count(key) or type(key) is np.ndarray


def is_layer(item: object) -> bool:
    return class_member(type(item), "named_children") is not MISSING


def _is_part(member: object) -> bool:
    return member.persistable if isinstance(member, Tensor) else is_layer(member)


def _has_part(variables: dict[str, Any], name: str) -> bool:
    return variables[name] is not None and _is_part(variables[name])
