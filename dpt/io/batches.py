"""Reads a batch: this worker's rows at once, and the others only if they are wanted."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.io.collate import collate
from dpt.ir.placement import split_evenly
from dpt.runtime.feeds import ShardedBatch, full_digest
from dpt.runtime.nesting import leaves, map_leaves
from dpt.tensor import dtypes
from dpt.tensor.foreign import is_array
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Strength, Tensor

Transform = Callable[[Any, "np.random.Generator"], Any]  # NumPy loads it on first use
Collate = Callable[[list[Any]], Any]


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


@dataclass
class Audit:
    """Rows that all workers read and compare once, to be sure that they have the same data set.

    Only steps use an audit up, so a worker that goes through the loader alone stays in step.
    """

    rows: int = sys.maxsize

    def take(self) -> int:
        rows, self.rows = self.rows, 0
        return rows


@dataclass
class Reader:
    """How the samples of one pass are read."""

    transform: Transform | None
    collate_fn: Collate | None
    key: tuple[int, ...]
    """With a sample's index, all that its transform's generator depends on."""
    turn: AbstractContextManager[Any]
    """Held while the user's code reads samples."""

    def samples(self, dataset: Any, indices: np.ndarray) -> list[Any]:
        with self.turn:
            if (transform := self.transform) is None:
                return [dataset[index] for index in indices.tolist()]
            return [
                transform(copied(dataset[index]), np.random.default_rng((*self.key, index)))
                for index in indices.tolist()
            ]

    def only_gathers(self, dataset: Any) -> bool:
        """Whether a batch is a copy of rows from dpt's own arrays, with none of the user's code."""
        takes_batches = hasattr(getattr(type(dataset), "__getitem__", None), "takes_batches")
        return takes_batches and self.transform is None and self.collate_fn is None

    def fields(self, dataset: Any, indices: np.ndarray) -> Any:
        if self.only_gathers(dataset):
            return dataset[indices]
        return (self.collate_fn or collate)(self.samples(dataset, indices))


@dataclass
class ShardReader:
    draw: Draw
    reader: Reader
    audits: Sequence[Audit]
    # Not cached_property, which in Python 3.11 has all threads take turns.
    _fields: Any = None
    _checksum: int | None = None

    def tensors(self, rank: int, workers: int) -> Any:
        indices = self.draw.indices
        placement = split_evenly(len(indices), workers)
        span = placement.span(rank)

        def sharded(rows: np.ndarray, path: str) -> Tensor:
            dtypes.as_dtype(rows.dtype)
            read = functools.partial(self._field, path)
            return Tensor(ShardedBatch(rows, placement, read, self._digest), Strength.ARRAY)

        if self.reader.collate_fn is None:
            mine = indices[span]
            # A worker with no rows still has to learn what a row looks like.
            own = self._read(mine if len(mine) else indices[:1])
            if all(map(is_numeric, leaves(own).values())):
                return map_leaves(lambda rows, path: sharded(rows[: len(mine)], path), own)

        def cut(field: Any, path: str) -> Any:
            """Sharded although it is all here, since steps then compare the workers' indices."""
            has_rows = is_numeric(field) and field.shape[:1] == indices.shape
            return sharded(field[span], path) if has_rows else _tensor(field, path)

        return map_leaves(cut, self._whole())

    def _read(self, indices: np.ndarray) -> Any:
        return self.reader.fields(self.draw.dataset, indices)

    def _whole(self) -> Any:
        if self._fields is None:
            self._fields = self._read(self.draw.indices)
        return self._fields

    def _field(self, path: str) -> np.ndarray:
        return leaves(self._whole())[path]

    def _digest(self) -> int:
        if self._checksum is None:
            draw, arrays = self.draw, [self.draw.indices]
            if rows := max(audit.take() for audit in self.audits):
                is_whole = self.reader.collate_fn is not None
                audited = self._whole() if is_whole else self._read(draw.indices[:rows])
                arrays += filter(is_numeric, leaves(audited).values())
            source = draw.bookmark.checksum if draw.bookmark else len(draw.dataset)
            self._checksum = hash((source, *map(full_digest, arrays)))
        return self._checksum


def whole_tensors(fields: Any) -> Any:
    return map_leaves(_tensor, fields)


def copied(sample: Any) -> Any:
    """With arrays of its own, so that writing to either changes nothing in the other."""

    def copy(field: Any, path: str) -> Any:
        if is_ragged(field):
            return [copy(array, path) for array in field]
        if isinstance(field, np.ndarray):
            return field.copy()
        return deepcopy(field) if is_array(field) else field

    return map_leaves(copy, sample)


def is_numeric(field: object) -> bool:
    return isinstance(field, np.ndarray) and field.dtype.kind in "biuf"


def _tensor(field: Any, path: str) -> Any:
    if not is_numeric(field):
        return field
    return Tensor(np.asarray(field, dtypes.as_dtype(field.dtype)), Strength.ARRAY)
