"""Arguments, results and samples may be tuples, lists and records, nested to any depth."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dpt.runtime.records import is_record, is_sealed, parts_of, path_to, rebuilt
from dpt.tensor.foreign import is_array
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Tensor

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


class _CycleError(Exception):
    """A container holds itself, so it cannot be rebuilt."""


def contents(item: Any, _within: tuple[int, ...] = ()) -> Iterator[Any]:
    """All that is nested in it, containers too, but for plain values such as numbers and text."""
    if id(item) in _within:
        raise _CycleError
    if is_sequence(item):
        parts = item
    elif is_record(item):
        # One at a time if they may come from a disk.
        parts = item.values() if is_sealed(item) else parts_of(item).values()
    else:
        return
    for part in parts:
        if type(part) not in _PLAIN:
            yield part
            yield from contents(part, (*_within, id(item)))


def holds(item: Any, wanted: Callable[[Any], bool], unwanted: Callable[[Any], bool] | None) -> bool:
    """Whether something `wanted` is nested in it, and nothing `unwanted` or circular."""
    found = False
    try:
        for part in contents(item):
            if unwanted and unwanted(part):
                return False
            found = found or wanted(part)
    except _CycleError:
        return False
    return found


def is_batch(record: object) -> bool:
    """Whether a record holds arrays with rows, and no state such as layers or parameters."""
    return not _is_state(record) and holds(record, has_rows, _is_state)


def has_rows(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.ndim > 0 and item.dtype.kind not in "OSUTMm"
    return (isinstance(item, Tensor) or is_array(item)) and getattr(item, "ndim", 1) > 0


def _is_state(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.persistable or not (item._stop_gradient or item._origin is not None)
    return hasattr(type(item), "set_state_dict")


def map_leaves(
    function: Callable[[Any, str], Any],
    item: Any,
    path: str = "",
    opens: Callable[[Any], bool] = is_batch,
) -> Any:
    """A like structure, with each leaf replaced by `function(leaf, its path)`.

    A record other than a plain or ordered dict is a leaf, unless `opens` says otherwise.
    """
    kind = type(item)
    if kind in (dict, OrderedDict):
        entries = item.items()
        return kind((k, map_leaves(function, x, f"{path}[{k!r}]", opens)) for k, x in entries)
    if is_sequence(item) and not is_ragged(item):
        parts = [map_leaves(function, x, f"{path}[{i}]", opens) for i, x in enumerate(item)]
        return sequence_like(item, parts)
    if is_record(item) and opens(item):
        entries = parts_of(item).items()
        return rebuilt(
            item, {k: map_leaves(function, x, path_to(k, path), opens) for k, x in entries}
        )
    return function(item, path)


def leaves(item: Any, opens: Callable[[Any], bool] = is_batch) -> dict[str, Any]:
    """The leaves, by path."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, path: found.setdefault(path, leaf), item, "", opens)
    return found


def is_sequence(item: object) -> bool:
    return type(item) in (tuple, list) or is_named_tuple(item)


def is_named_tuple(item: object) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_fields")


def sequence_like(sequence: Any, parts: list[Any]) -> Any:
    return type(sequence)(*parts) if is_named_tuple(sequence) else type(sequence)(parts)
