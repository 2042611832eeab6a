"""Stacks samples into a batch, or names the sample that does not fit."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from dpt.runtime.nesting import has_rows, is_named_tuple
from dpt.runtime.records import Attribute, is_record, parts_of, path_to, rebuilt

_NONE, _TEXT, _NUMBERS = "None", "text", "a number or an array"
_ALL = slice(None)
_DROP = "Give it a value, or give the DataLoader a collate_fn that leaves it out."
_PAD = (
    "Give the DataLoader a collate_fn to pad them, or to return them as a list of arrays, a ragged "
    "batch."
)
_COUNT = (
    "Samples must have equal numbers of fields, and each item of a list or a tuple is a field. "
    "Make a sequence, such as a sentence's ids, an array with np.array(...)."
)


class FromFirst:
    """A private attribute of a mapping, which a batch takes from its first sample."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Collator:
    """The default `collate_fn`. Keys keep the order in which it first met them."""

    def __init__(self) -> None:
        self._orders: dict[frozenset[Any], list[Any]] = {}

    def __call__(
        self, samples: Sequence[Any], names: Any, rows: slice = _ALL, path: str = ""
    ) -> Any:
        """One sample's structure, with an array of `rows` in each field. Text is a list.

        `names` are what an error calls the samples, such as their indices.
        """
        first = samples[0]
        if len(set(map(type, samples))) > 1:
            kinds = list(map(_kind, samples))
            if _TEXT in kinds and all(
                kind == _TEXT or _is_missing(x) for kind, x in zip(kinds, samples, strict=True)
            ):
                return list(samples[rows])
            remedy = _DROP if _NONE in kinds else "All samples must have one structure."
            _require_alike(kinds, names, path, "is {}", remedy)
        if first is None:
            if not path:
                raise ValueError(f"Sample {names[0]} is None. {_DROP}")
            return None
        if isinstance(first, str | bytes):
            return list(samples[rows])
        if isinstance(first, tuple | list):
            _require_alike(list(map(len, samples)), names, path, "has {} fields", _COUNT)
            columns = enumerate(zip(*samples, strict=True))
            fields = [self(column, names, rows, f"{path}[{i}]") for i, column in columns]
            return type(first)(*fields) if is_named_tuple(first) else tuple(fields)
        if is_record(first):
            return self._records(samples, names, rows, path)
        return _stacked(samples, names, path)[rows]

    def _records(self, samples: Sequence[Any], names: Any, rows: slice, path: str) -> Any:
        first = samples[0]
        if isinstance(first, Mapping) and not _shows_its_entries(first, samples):
            first, *_ = samples = list(map(dict, samples))
        parts = samples if type(first) is dict else list(map(parts_of, samples))
        if any(each.keys() != parts[0].keys() for each in parts):
            shown = [[key.name if type(key) is Attribute else key for key in x] for x in parts]
            keys = [str(sorted(each, key=repr)) for each in shown]
            _require_alike(keys, names, path, "has the keys {}", "Samples need the same keys.")
        batch = {}
        for key in self._orders.setdefault(frozenset(parts[0]), list(parts[0])):
            if _is_private(first, key) and not has_rows(parts[0][key]):
                batch[key] = FromFirst(parts[0][key])
            else:
                batch[key] = self([each[key] for each in parts], names, rows, path_to(key, path))
        return rebuilt(first, batch)


def _stacked(samples: Sequence[Any], names: Sequence[object], path: str) -> np.ndarray:
    arrays = list(map(np.asarray, samples))
    _require_alike([array.shape for array in arrays], names, path, "has shape {}", _PAD)
    if (batch := np.array(arrays)).dtype.kind in "biuf":
        return batch
    holdings = ["numbers" if array.dtype.kind in "biuf" else "no numbers" for array in arrays]
    _require_alike(holdings, names, path, "holds {}", "Convert it.")
    return np.stack(arrays)


def _require_alike(
    traits: Sequence[Hashable], names: Sequence[object], path: str, verb: str, remedy: str
) -> None:
    """Blames the first sample that differs from most."""
    if traits.count(traits[0]) == len(traits):
        return
    usual = Counter(trait for trait in traits if trait != _NONE).most_common(1)[0][0]
    odd = next(position for position, trait in enumerate(traits) if trait != usual)
    raise ValueError(
        f"Sample {names[odd]}{f', at {path},' if path else ''} {verb.format(traits[odd])}, but "
        f"sample {names[traits.index(usual)]} {verb.format(usual)}. {remedy}"
    )


def _kind(sample: object) -> str:
    if sample is None:
        return _NONE
    if isinstance(sample, str | bytes):
        return _TEXT
    if isinstance(sample, tuple | list):
        return "a tuple or a list"
    if isinstance(sample, Mapping):
        return "a mapping"
    return f"a {type(sample).__name__}" if is_record(sample) else _NUMBERS


def _is_missing(text: object) -> bool:
    """pandas marks a missing text with NaN."""
    return text is None or (isinstance(text, float) and math.isnan(text))


def _is_private(record: object, key: Any) -> bool:
    is_private = type(key) is Attribute and key.name.startswith(("_", "default_factory"))
    return is_private and isinstance(record, Mapping)


def _shows_its_entries(first: Mapping[Any, Any], samples: Sequence[Any]) -> bool:
    """Whether the samples' type can hold the batch. It cannot if it computes what it returns."""
    if len(set(map(type, samples))) > 1:
        return False
    entries = () if type(first) is dict else parts_of(first).items()
    return all(type(key) is Attribute or first[key] is part for key, part in entries)
