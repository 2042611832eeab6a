"""Batches that are the same at any worker count, of which each worker reads only its own rows."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.distributed import get_rank, get_world_size
from dpt.io.collate import read_batch
from dpt.io.datasets import Dataset
from dpt.ir.placement import deal
from dpt.ops.random import shuffled_order
from dpt.runtime.feeds import Dealt, Local, full_digest
from dpt.runtime.nesting import leaves, map_leaves
from dpt.tensor import dtypes
from dpt.tensor.tensor import Firmness, Tensor, TensorLike


@dataclass
class _Audit:
    """Rows that all workers read and compare once, to be sure that they have the same data set.

    Only steps use an audit up, so a worker that goes through the loader alone stays in step.
    """

    rows: int

    def take(self) -> int:
        rows, self.rows = self.rows, 0
        return rows


class DataLoader:
    """Yields whole batches. With `shuffle` the order is new each epoch; `dpt.seed` decides it."""

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> None:
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise TypeError(f"A data set needs __getitem__ and __len__; {dataset!r} lacks them.")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        self.dataset, self.batch_size = dataset, batch_size
        self.shuffle, self.drop_last = shuffle, drop_last
        self._audit = _Audit(batch_size)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        length, size = len(self.dataset), self.batch_size
        order = shuffled_order(length) if self.shuffle else np.arange(length)
        audits = self._audit, _Audit(1)  # the loader's whole first batch, then one row an epoch
        rank, workers = get_rank(), get_world_size()
        for number in range(len(self)):
            batch = _Batch(self.dataset, order[number * size : (number + 1) * size], audits)
            yield batch.whole_tensors() if workers == 1 else batch.dealt_tensors(rank, workers)

    __call__ = __iter__


class _Batch:
    def __init__(self, dataset: Dataset, indices: np.ndarray, audits: Sequence[_Audit]) -> None:
        self._dataset, self._indices, self._audits = dataset, indices, audits

    @functools.cached_property
    def _whole(self) -> Any:
        return read_batch(self._dataset, self._indices)

    def whole_tensors(self) -> Any:
        return map_leaves(lambda field, path: _tensor(field), self._whole)

    def dealt_tensors(self, rank: int, workers: int) -> Any:
        placement = deal(len(self._indices), workers)
        mine = self._indices[placement.span(rank)]
        # A worker with no rows still has to learn what a row looks like.
        own = read_batch(self._dataset, mine if len(mine) else self._indices[:1])
        if not all(map(_is_numeric, leaves(own).values())):
            return self.whole_tensors()

        def dealt(rows: np.ndarray, path: str) -> Tensor:
            dtypes.as_dtype(rows.dtype)
            read = functools.partial(self._field, path)
            return Tensor(Dealt(rows[: len(mine)], placement, read, self._digest), Firmness.ARRAY)

        return map_leaves(dealt, own)

    def _field(self, path: str) -> np.ndarray:
        return leaves(self._whole)[path]

    def _digest(self) -> int:
        return self._checksum

    @functools.cached_property
    def _checksum(self) -> int:
        arrays = [self._indices]
        if rows := max(audit.take() for audit in self._audits):
            arrays += leaves(read_batch(self._dataset, self._indices[:rows])).values()
        return hash((len(self._dataset), *map(full_digest, arrays)))


def local(array: TensorLike) -> Tensor:
    """Mark rows as this worker's own part of the batch: a step joins the parts in rank order."""
    rows = np.array(array)
    if not rows.ndim:
        raise ValueError("dpt.io.local takes rows, but was given a single number.")
    rows = np.asarray(rows, dtypes.as_dtype(rows.dtype))
    firmness = array._firmness if isinstance(array, Tensor) else Firmness.ARRAY
    return Tensor(Local(rows) if get_world_size() > 1 else rows, firmness)


def _is_numeric(field: object) -> bool:
    return isinstance(field, np.ndarray) and field.dtype.kind in "biuf"


def _tensor(field: Any) -> Any:
    if not _is_numeric(field):
        return field
    return Tensor(np.asarray(field, dtypes.as_dtype(field.dtype)), Firmness.ARRAY)
