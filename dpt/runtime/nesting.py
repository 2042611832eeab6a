"""Arguments and results may be tuples, lists and dicts of tensors, nested to any depth."""

import dataclasses
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from dpt.tensor.ragged import is_ragged


def map_leaves(function: Callable[[Any, str], Any], item: Any, path: str = "") -> Any:
    """A like structure, with each leaf replaced by `function(leaf, its path)`."""
    kind = type(item)
    if kind in (dict, OrderedDict):
        return kind((key, map_leaves(function, x, f"{path}[{key!r}]")) for key, x in item.items())
    if is_ragged(item):
        return function(item, path)
    if kind in (tuple, list) or is_named_tuple(item):
        parts = [map_leaves(function, x, f"{path}[{i}]") for i, x in enumerate(item)]
        return kind(*parts) if is_named_tuple(item) else kind(parts)
    return function(item, path)


def is_named_tuple(item: object) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_fields")


def leaves(item: Any) -> dict[str, Any]:
    """The leaves, by path."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, path: found.setdefault(path, leaf), item)
    return found


def fields_of(item: object) -> dict[Any, Any]:
    """The parts of a leaf that is a dataclass, a namespace or a special kind of dict."""
    if isinstance(item, dict):
        return dict(item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return dict(vars(item)) if isinstance(item, types.SimpleNamespace) else {}
