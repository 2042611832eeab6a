"""A batch on its way: the samples that were chosen for it, and its fields as tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.io.collate import FromFirst
from dpt.runtime.nesting import holds, is_batch, leaves, map_leaves
from dpt.tensor import dtypes
from dpt.tensor.tensor import Strength, Tensor


@dataclass(frozen=True)
class Bookmark:
    """The way back to a batch of a stream."""

    start: int
    """How many samples came before the block that the batch is in."""
    state: Any
    """The stream's own state at that point, if it keeps one."""
    checksum: int
    """Of the batch's first sample."""


@dataclass
class Draw:
    """The samples that were chosen for a batch. A stream's are held here, by their numbers."""

    dataset: Any
    indices: np.ndarray
    bookmark: Bookmark | None = None
    state_after: Any = None
    repeats: np.ndarray | None = None
    """How often each index has come earlier in the pass, if any may have."""

    @property
    def numbers(self) -> np.ndarray:
        """What each sample's randomness goes by: its index, were the data set laid end to end."""
        if self.repeats is None:
            return self.indices
        return self.indices + self.repeats * len(self.dataset)

    def __getitem__(self, rows: slice) -> "Draw":
        repeats = None if self.repeats is None else self.repeats[rows]
        return Draw(self.dataset, self.indices[rows], repeats=repeats)


def map_fields(function: Callable[[Any, str], Any], fields: Any) -> Any:
    return map_leaves(function, fields, "", _has_fields)


def fields_by_path(fields: Any) -> dict[str, Any]:
    return leaves(fields, _has_fields)


def _has_fields(record: object) -> bool:
    return is_batch(record) or holds(record, lambda part: type(part) is FromFirst, None)


def whole_tensors(fields: Any) -> Any:
    return map_fields(as_field, fields)


def is_numeric(field: object) -> bool:
    return isinstance(field, np.ndarray) and field.dtype.kind in "biuf"


def as_field(field: Any, path: str) -> Any:
    """What the loader yields for it."""
    if not is_numeric(field):
        return field.value if type(field) is FromFirst else field
    return Tensor(np.asarray(field, dtypes.as_dtype(field.dtype)), Strength.ARRAY)
