"""The kinds of location in which a trace may find a Python value, and how each is read and set."""

import collections
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.runtime.feeds import full_digest
from dpt.runtime.guards.frames import NULL, contents_of
from dpt.tensor.foreign import as_array

MISSING = NULL
_IS_HEAP_TYPE = 1 << 9


@dataclass(slots=True)
class Location:
    owner: Any
    name: Any
    label: str
    read: Callable[[], Any]
    before: Any
    """What it held when the body first touched it."""
    is_read: bool = False
    """Whether the body used that. A count that it only adds to is not read."""
    is_set: bool = False
    """Whether the body put a value there that does not build on the old one."""
    is_counting: bool = False
    """True between the two halves of an augmented assignment."""
    write: Callable[[Any], None] | None = None
    """Given once the body was seen to assign to it."""

    @property
    def is_new_key(self) -> bool:
        """Whether a dict has gained it, even with no assignment, as by `setdefault`."""
        is_item = self.before is MISSING and is_a(self.owner, dict)
        return is_item and self.content() is not MISSING

    def content(self) -> Any:
        """What it holds now. The place itself may be gone, as the end of a list can be."""
        try:
            return self.read()
        except IndexError:
            return MISSING


def is_a(item: object, kinds: Any) -> bool:
    """`isinstance`, which a proxy can neither fool nor notice."""
    return issubclass(type(item), kinds)


def class_member(cls: type, name: str) -> Any:
    """What the class has under that name, before any descriptor is run."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def _native_base(cls: type) -> type:
    """The nearest base that is written in C, and so may keep state which attributes do not show."""
    return next(
        base
        for base in cls.__mro__
        if not base.__flags__ & _IS_HEAP_TYPE
        or getattr(base.__dict__.get("__new__"), "__self__", None) is base
        or any(
            type(member) is types.WrapperDescriptorType and member.__objclass__ is base
            for member in base.__dict__.values()
        )
    )


native_base: Callable[[type], Any] = functools.lru_cache(maxsize=1024)(_native_base)


def plain_attribute(owner: object, name: str) -> Any:
    """The attribute, without asking the class's own `__getattr__` or `__getattribute__`."""
    try:
        return native_base(type(owner)).__getattribute__(owner, name)
    except AttributeError:
        return MISSING


def attribute_reader(owner: object, name: str) -> Callable[[], Any]:
    cls = type(owner)
    is_hooked = type(class_member(cls, "__getattribute__")) is not types.WrapperDescriptorType or (
        class_member(cls, "__getattr__") is not MISSING and plain_attribute(owner, name) is MISSING
    )
    if is_hooked:
        return functools.partial(plain_attribute, owner, name)
    return functools.partial(getattr, owner, name, MISSING)


def attribute_writer(owner: object, name: str) -> Callable[[Any], None]:
    return functools.partial(native_base(type(owner)).__setattr__, owner, name)


def item_reader(container: Any, key: Any) -> Callable[[], Any]:
    if isinstance(container, dict):
        return functools.partial(dict.get, container, key, MISSING)
    if isinstance(container, set):
        return functools.partial(set.__contains__, container, key)
    return functools.partial(native_base(type(container)).__getitem__, container, key)


def item_writer(container: Any, key: Any) -> Callable[[Any], None]:
    return functools.partial(native_base(type(container)).__setitem__, container, key)


def remove(owner: Any, name: Any, is_attribute: bool) -> None:
    """An attribute, an item, or a cell's contents."""
    if is_attribute:
        native_base(type(owner)).__delattr__(owner, name)
    elif type(owner) is types.CellType:
        del owner.cell_contents
    else:
        native_base(type(owner)).__delitem__(owner, name)


def cell_reader(cell: types.CellType) -> Callable[[], Any]:
    if contents_of(cell) is MISSING:
        return functools.partial(contents_of, cell)
    return functools.partial(getattr, cell, "cell_contents", MISSING)


def members_of(container: Any) -> tuple[Any, ...]:
    """Of a dict, its keys and then its values. A subclass's own methods are not asked."""
    base = native_base(type(container))
    if isinstance(container, dict):
        return (*base.__iter__(container), *base.values(container))
    return tuple(base.__iter__(container))


def set_members(container: Any, members: tuple[Any, ...]) -> None:
    """The reverse of `members_of`."""
    base = native_base(type(container))
    base.clear(container)
    if isinstance(container, dict):
        half = len(members) // 2
        for key, member in zip(members[:half], members[half:], strict=True):
            base.__setitem__(container, key, member)
    else:
        (base.update if isinstance(container, set) else base.extend)(container, members)


def members_reader(container: Any) -> Callable[[], Any]:
    if type(container) in (dict, collections.OrderedDict):
        return lambda: (*container, *container.values())
    return functools.partial(tuple if type(container) in (list, set) else members_of, container)


def summary_of(item: Any, index: Any = ...) -> tuple[Any, ...]:
    """Of an array of any library, or of the part that the index picks."""
    array = np.asarray(as_array(item)[index])
    if array.dtype.hasobject:
        return array.shape, *array.flat
    return array.shape, array.dtype, full_digest(array)
