"""Stacks samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dpt.runtime.nesting import is_named_tuple


def collate(samples: Sequence[Any], rows: int | None = None) -> Any:
    """One sample's structure, with an array of the first `rows` in each field. Text is a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        for sample in samples:
            if sample.keys() != first.keys():
                raise ValueError(f"Samples need the same keys, not {[*first]} and {[*sample]}.")
        return {key: collate([sample[key] for sample in samples], rows) for key in first}
    if isinstance(first, tuple | list):
        if any(len(sample) != len(first) for sample in samples):
            raise ValueError(
                "Samples must have equal numbers of fields, and each item of a list or a tuple is "
                "a field. Make a sequence, such as a sentence's ids, an array with np.array(...)."
            )
        fields = [collate(column, rows) for column in zip(*samples, strict=True)]
        return type(first)(*fields) if is_named_tuple(first) else tuple(fields)
    if isinstance(first, str | bytes):
        return list(samples[:rows])
    arrays = [np.asarray(sample) for sample in samples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(
            f"Samples of shapes {sorted(shapes)} cannot be stacked. Give the DataLoader a "
            "collate_fn to pad them, or to return them as a list of arrays, a ragged batch."
        )
    return np.stack(arrays)[:rows]
