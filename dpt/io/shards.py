"""Reads a batch in shards: this worker's rows at once, and the others only if they are wanted.

A worker cannot tell from its own rows what type the whole batch has, or whether another row is
bad, and the loader may not ask. So a step has the workers compare what they read, and if that
differs they all read the whole batch.
"""

import contextlib
import functools
import sys
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collectives.group import Tag
from collectives.world import connect
from dpt.io.batches import Draw, as_field, fields_by_path, is_numeric, map_fields
from dpt.io.collate import FromFirst
from dpt.io.reading import Reader
from dpt.ir.placement import split_evenly
from dpt.ops.checks import DataError
from dpt.runtime.debugging.timeline import Kind, span
from dpt.runtime.feeds import ShardedBatch, full_digest
from dpt.tensor import dtypes
from dpt.tensor.tensor import Strength, Tensor

FAILED = -1
"""In place of the checksum of a worker's layout."""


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
class ShardedPass:
    reader: Reader
    rank: int
    workers: int
    loader_audit: Audit
    """Of the loader's whole first batch."""
    audit: Audit = field(default_factory=lambda: Audit(1))
    paths: list[str] | None = None
    """The fields of the pass's first sample, which all workers know; none unless all numeric."""

    def __post_init__(self) -> None:
        self.begins_whole = self.loader_audit.rows > 0

    def read(self, draw: Draw) -> tuple[Draw, Any]:
        return draw, _Batch(draw, self).tensors()


class _Batch:
    def __init__(self, draw: Draw, current: ShardedPass) -> None:
        self._draw, self._pass, self._reader = draw, current, current.reader
        self._placement = split_evenly(len(draw.indices), current.workers)
        self._span = self._placement.span(current.rank)
        self._is_certain = bool(self._reader.collate_fn) or self._reader.only_gathers(draw.dataset)
        """Whether every worker knows the whole batch's types."""
        self.is_confirmed = self._is_mixed = False
        # Not cached_property, which in Python 3.11 has all threads take turns.
        self._fields: Any = None
        self._by_path: dict[str, Any] | None = None
        self._error: Exception | None = None
        self._first_row: Any = None
        self._checksum: int | None = None
        self._layout = FAILED

    def tensors(self) -> Any:
        if self._reader.collate_fn is not None:
            return self._cut_from_whole()
        if self._is_certain:
            own = self._reader.fields(self._rows_of(self._pass.rank))
            return self._sharded(own) if _numeric_paths(own) else self._cut_from_whole()
        if (own := self._own()) is not None:
            self._layout = layout_of(own)
            return self._sharded(own)
        try:
            self._layout = layout_of(self._whole())
        except Exception:
            # A worker whose own rows are fine goes on to a step. This one must meet it there.
            ranks = range(self._pass.workers if self._pass.paths else 0)
            others = (self._usual(self._samples_of(rank), rank) for rank in ranks)
            if (usual := next((x for x in others if x is not None), None)) is None:
                raise
            return self._sharded(usual)
        return self._cut_from_whole()

    def confirm(self) -> bool:
        """Returns whether the workers' rows differed in type, so that all must be read again."""
        if not self.is_confirmed:
            with span(Kind.PEERS, "before the step"):
                layouts = set(connect().gather_counts(Tag.LOADED_ROWS, self._layout))
            if len(layouts) > 1 or FAILED in layouts:
                with contextlib.suppress(Exception):  # it is kept
                    self._whole()
                raise_together(self._error)
                self._is_mixed = True
            self.is_confirmed = True
        return self._is_mixed

    def _own(self) -> Any:
        """This worker's rows, if nothing speaks against the others being like them."""
        current = self._pass
        samples = None if current.paths == [] else self._samples_of(current.rank)
        if current.paths is None:  # all workers read these rows, which a step's audit needs anyway
            if not current.begins_whole:
                with contextlib.suppress(Exception):  # reading the whole batch will raise it
                    self._first_row = self._reader.fields(self._draw[:1])
            is_whole = self._first_row is None
            current.paths = _numeric_paths(self._whole() if is_whole else self._first_row)
        return self._usual(samples, current.rank) if self._fields is None else None

    def _rows_of(self, rank: int) -> Draw:
        """A worker with no rows still has to learn what a row looks like."""
        rows = self._draw[self._placement.span(rank)]
        return rows if len(rows.indices) else self._draw[:1]

    def _samples_of(self, rank: int) -> list[Any] | None:
        with contextlib.suppress(Exception):  # reading the whole batch will raise the first error
            return self._reader.samples(self._rows_of(rank))
        return None

    def _usual(self, samples: list[Any] | None, rank: int) -> Any:
        """A worker's samples as a batch, unless they fail or differ from the pass's first."""
        if samples is None:
            return None
        with contextlib.suppress(Exception):  # as above
            rows = self._reader.collate(samples, self._rows_of(rank).indices)
            if not self._pass.paths or _numeric_paths(rows) != self._pass.paths:
                return None
            if rank and any(type(x) is FromFirst for x in fields_by_path(rows).values()):
                first = fields_by_path(self._reader.fields(self._draw[:1]))
                return map_fields(lambda x, at: first[at] if type(x) is FromFirst else x, rows)
            return rows
        return None

    def _sharded(self, own: Any) -> Any:
        count = self._span.stop - self._span.start

        def sharded(rows: Any, path: str) -> Any:
            return self._tensor(rows[:count], path) if is_numeric(rows) else as_field(rows, path)

        return map_fields(sharded, own)

    def _cut_from_whole(self) -> Any:
        """Sharded although it is all here, since steps then compare the workers' indices."""

        def cut(rows: Any, path: str) -> Any:
            has_rows = is_numeric(rows) and rows.shape[:1] == self._draw.indices.shape
            return self._tensor(rows[self._span], path) if has_rows else as_field(rows, path)

        return map_fields(cut, self._whole())

    def _tensor(self, rows: np.ndarray, path: str) -> Tensor:
        rows = np.asarray(rows, dtypes.as_dtype(rows.dtype))
        read = functools.partial(self._field, path)
        tensor = Tensor(
            shard := ShardedBatch(rows, self._placement, read, self._digest), Strength.ARRAY
        )
        shard.unconfirmed = None if self._is_certain else self
        shard.is_at_hand = self._reader.collate_fn is not None
        return tensor

    def _whole(self) -> Any:
        if self._error:
            raise self._error
        if self._by_path is None:
            try:
                fields = self._reader.fields(self._draw)
                for array in filter(is_numeric, (by_path := fields_by_path(fields)).values()):
                    dtypes.as_dtype(array.dtype)
            except Exception as error:
                self._error = error
                raise
            self._fields, self._by_path = fields, by_path
        return self._fields

    def _field(self, path: str) -> np.ndarray:
        self._whole()
        field = self._by_path[path]  # type: ignore[index]
        return np.asarray(field, dtypes.as_dtype(field.dtype)) if is_numeric(field) else field

    def _digest(self) -> int:
        if self._checksum is None:
            draw, arrays = self._draw, [self._draw.indices]
            if rows := max(self._pass.loader_audit.take(), self._pass.audit.take()):
                if rows > 1 or self._reader.collate_fn is not None:
                    audited = self._whole()
                else:
                    audited = self._first_row
                    audited = self._reader.fields(draw[:1]) if audited is None else audited
                arrays += filter(is_numeric, fields_by_path(audited).values())
            source = draw.bookmark.checksum if draw.bookmark else len(draw.dataset)
            self._checksum = hash((source, *map(full_digest, arrays)))
        return self._checksum


def layout_of(fields: Any) -> int:
    """A checksum of each field's type and row shape."""
    layout = [
        (path, x.dtype.str, x.shape[1:]) if is_numeric(x) else ""
        for path, x in fields_by_path(fields).items()
    ]
    return zlib.crc32(repr(list(filter(None, layout))).encode())


def raise_together(error: Exception | None) -> None:
    """Raises on every worker if any has an error. All must call this."""
    text = error and " ".join(
        [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    )
    texts = connect().all_gather_object(text)
    if error:
        raise error
    for rank, theirs in enumerate(texts):
        if theirs:
            raise DataError(f"Rank {rank} could not read its part of the batch. {theirs}")


def _numeric_paths(fields: Any) -> list[str]:
    """Of all the fields, or none if other rows could turn one into something else than a tensor."""
    arrays = {at: x for at, x in fields_by_path(fields).items() if type(x) is not FromFirst}
    return list(arrays) if all(map(_is_surely_numeric, arrays.values())) else []


def _is_surely_numeric(rows: Any) -> bool:
    if not is_numeric(rows):
        return False
    dtypes.as_dtype(rows.dtype)
    may_be_missing_text = rows.ndim == 1 and rows.dtype == np.float64 and np.isnan(rows).all()
    return not may_be_missing_text
