"""The kinds of location in which a trace may find a Python value, and how each is read and set."""

import types
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dpt.runtime.feeds import full_digest, sampled_digest
from dpt.runtime.guards.bytecode import Access
from dpt.runtime.guards.checks import same
from dpt.runtime.guards.introspection import (
    MISSING,
    assign,
    attribute_of,
    contents_of,
    element_of,
    generator_state,
    package_of,
)

_LARGEST_ARRAY_READ_WHOLE = 2**18


@dataclass
class Location:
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


def of_array(label: str, array: np.ndarray) -> Location:
    if array.nbytes > _LARGEST_ARRAY_READ_WHOLE:
        return Location(label, partial(sampled_digest, array), sampled=array)
    return Location(label, partial(full_digest, array))


def of_contents(label: str, container: Any, is_cache: bool) -> Location:
    if isinstance(container, Mapping):
        return Location(label, lambda: (*container, *container.values()), is_cache=is_cache)
    return Location(label, partial(tuple, container), is_cache=is_cache)


def of_length(label: str, container: Sized) -> Location:
    return Location(label, partial(len, container))


def of_generator(label: str, generator: object) -> Location:
    return Location(label, partial(generator_state, generator), is_generator=True)


def of_key(label: str, mapping: dict[Any, Any], key: object) -> Location:
    return Location(label, partial(mapping.get, key, MISSING), partial(mapping.__setitem__, key))


def of_index(label: str, sequence: list[Any] | tuple[Any, ...], index: int) -> Location:
    write = partial(sequence.__setitem__, index) if isinstance(sequence, list) else None
    return Location(label, partial(element_of, sequence, index), write)


def of_cell(label: str, cell: types.CellType) -> Location:
    return Location(label, partial(contents_of, cell), partial(setattr, cell, "cell_contents"))


def of_attribute(label: str, owner: object, name: str, member: object) -> Location | None:
    """`member` is what a static look-up finds. None if each read makes a new object, like `.T`."""
    read: Callable[[], Any] = partial(getattr, owner, name, MISSING)
    if member is MISSING or isinstance(member, types.GetSetDescriptorType):
        read = partial(attribute_of, owner, name)
        if not same(read(), read()):
            return None
    is_cache = name[0] == "_" and package_of(type(owner)) == "dpt"
    return Location(label, read, partial(assign, owner, name), is_cache=is_cache)
