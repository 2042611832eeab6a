"""Takes apart and rebuilds records: dataclasses, namespaces and mappings of any type.

A record is rebuilt as pickle would, without its `__init__`, `__setitem__` or `__setattr__`. So it
may be frozen or read-only, and nothing that its class does to new values is done twice.
"""

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple


class Attribute(NamedTuple):
    """The key of a part that is an attribute, and not an entry of a mapping."""

    name: str


def is_record(item: object) -> bool:
    return _is_record_type(type(item))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_record_type(kind: type) -> bool:
    return issubclass(kind, Mapping | SimpleNamespace) or dataclasses.is_dataclass(kind)


def parts_of(record: Any) -> dict[Any, Any]:
    """Its entries by key, and then its attributes."""
    if type(record) is dict:
        return dict(record)
    attributes = _attributes(record)
    if isinstance(record, dict):
        entries = _entries(record)
    elif name := _storage_name(record, attributes):
        entries = _entries(attributes.pop(name))
    elif _is_sealed(record, attributes):
        return dict(record)
    else:
        entries = {}
    return entries | {Attribute(name): part for name, part in attributes.items()}


def rebuilt(record: Any, parts: dict[Any, Any]) -> Any:
    """A record of the same type that has these parts, and shares no container with the original."""
    kind = type(record)
    if kind is dict:
        return dict(parts)
    attributes = _attributes(record)
    if _is_sealed(record, attributes):
        return _constructed(kind, parts)
    base: Any = next(x for x in (OrderedDict, dict, SimpleNamespace, object) if issubclass(kind, x))
    twin = base.__new__(kind)
    if getattr(record, "__dict__", None) is record:
        object.__setattr__(twin, "__dict__", twin)
    if name := _storage_name(record, attributes):
        storage = attributes[name]
        kept = {key: x for key, x in parts_of(storage).items() if type(key) is Attribute}
        entries = {key: x for key, x in parts.items() if type(key) is not Attribute}
        parts = {key: x for key, x in parts.items() if type(key) is Attribute}
        parts[Attribute(name)] = rebuilt(storage, entries | kept)
    update(twin, parts)
    return twin


def update(record: Any, parts: Mapping[Any, Any], removed: Iterable[Any] = ()) -> None:
    """Set some parts and remove others, in place."""
    for key in removed:
        if type(key) is Attribute:
            object.__delattr__(record, key.name)
        else:
            cls, entries = _entry_store(record)
            cls.__delitem__(entries, key)
    for key, part in parts.items():
        if type(key) is not Attribute:
            cls, entries = _entry_store(record)
            cls.__setitem__(entries, key, part)
        elif slot := _slots(type(record)).get(key.name):  # type: ignore[arg-type]
            slot.__set__(record, part)
        else:
            vars(record)[key.name] = part


def fields_of(item: object) -> dict[Any, Any]:
    """What a record shows its users: a mapping's entries, or else attributes by name."""
    if isinstance(item, Mapping):
        return dict(item)
    return _attributes(item) if is_record(item) else {}


def path_to(key: Any, path: str) -> str:
    return f"{path}.{key.name}" if type(key) is Attribute else f"{path}[{key!r}]"


def is_sealed(record: object) -> bool:
    """Whether it is a mapping whose entries can be reached only through its own methods."""
    return not isinstance(record, dict) and _is_sealed(record, _attributes(record))


def _is_sealed(record: object, attributes: dict[str, Any]) -> bool:
    if isinstance(record, dict | SimpleNamespace) or not isinstance(record, Mapping):
        return False
    if _storage_name(record, attributes) or dataclasses.is_dataclass(record):
        return False
    return not (attributes and all(key in attributes for key in record))


def _storage_name(record: object, attributes: dict[str, Any]) -> str | None:
    """The attribute in which a mapping keeps its entries, as a UserDict does in `data`."""
    if isinstance(record, Mapping) and not isinstance(record, dict):
        for name, part in attributes.items():
            if isinstance(part, dict | MappingProxyType) and list(part) == list(record):
                return name
    return None


def _entry_store(record: Any) -> tuple[Any, Any]:
    """Where entries are written, after the class whose methods write them."""
    if not isinstance(record, dict):
        attributes = _attributes(record)
        name = _storage_name(record, attributes)
        record = attributes[name] if name else record
    return next(x for x in (OrderedDict, dict, type(record)) if isinstance(record, x)), record


def _entries(mapping: Any) -> dict[Any, Any]:
    if isinstance(mapping, OrderedDict):
        return {key: dict.__getitem__(mapping, key) for key in OrderedDict.__iter__(mapping)}
    return dict(dict.items(mapping) if isinstance(mapping, dict) else mapping)


def _attributes(record: object) -> dict[str, Any]:
    kind: Any = type(record)
    own = object.__getattribute__(record, "__dict__") if kind.__dictoffset__ else {}
    attributes = {} if own is record else dict(own)
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # it is not set
            attributes[name] = slot.__get__(record)
    return attributes


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    """A defaultdict's factory is one too."""
    members = [item for cls in reversed(kind.__mro__) for item in vars(cls).items()]
    return {n: x for n, x in members if type(x) is MemberDescriptorType and n != "__dict__"}


def _constructed(kind: type, entries: dict[Any, Any]) -> Any:
    """A type that is not made from a dict, such as that of `np.load`, gives way to the dict."""
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        twin = kind(dict(entries))
        if list(twin) == list(entries) and all(twin[key] is x for key, x in entries.items()):
            return twin
    return dict(entries)
