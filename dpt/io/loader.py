"""Batches that are the same at any worker count, of which each worker reads only its own rows."""

import functools
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.distributed import get_rank, get_world_size
from dpt.io.collate import read_batch
from dpt.io.datasets import Dataset
from dpt.io.position import Position
from dpt.io.samplers import BatchSampler, refuse_iterator
from dpt.ir.placement import deal
from dpt.runtime.feeds import Dealt, Local, full_digest
from dpt.runtime.nesting import leaves, map_leaves
from dpt.tensor import dtypes
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Firmness, Tensor, TensorLike
from launch import cores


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
    """Yields whole batches. With `shuffle` the order is new each epoch; `dpt.seed` decides it.

    `batch_sampler` yields the indices of each whole batch, and `collate_fn` makes a batch from the
    list of all its samples.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise TypeError(f"A data set needs __getitem__ and __len__; {dataset!r} lacks them.")
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function, not {type(collate_fn).__name__}.")
        if batch_sampler is None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, drop_last)
        elif batch_size != 1 or shuffle or drop_last:
            raise ValueError(
                "A batch_sampler decides the batches itself, so leave out batch_size, shuffle and "
                "drop_last."
            )
        refuse_iterator("batch_sampler", batch_sampler)
        self.dataset, self.batch_sampler, self.collate_fn = dataset, batch_sampler, collate_fn
        self._audit = _Audit(sys.maxsize)
        self._position = Position()

    def __len__(self) -> int:
        return len(self.batch_sampler)  # type: ignore[arg-type]  # a sampler may have no length

    @property
    def batch_size(self) -> int | None:
        return getattr(self.batch_sampler, "batch_size", None)

    def __iter__(self) -> Iterator[Any]:
        audits = self._audit, _Audit(1)  # the loader's whole first batch, then one row an epoch
        rank, workers = get_rank(), get_world_size()
        is_dealt = workers > 1 and not cores.bitwise_shards()  # bitwise steps take all rows
        for indices in self._position.walk(self):
            batch = _Batch(self.dataset, indices, self.collate_fn, audits)
            yield batch.dealt_tensors(rank, workers) if is_dealt else batch.whole_tensors()

    __call__ = __iter__

    def state_dict(self) -> dict[str, Any]:
        """How far the pass in progress has come. A batch counts as done once it is yielded."""
        return self._position.state(self)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next batch will be the one that followed when the state was taken."""
        self._position.restore(self, state_dict)

    def _checked(self, batch: Sequence[int]) -> np.ndarray:
        """All of the indices, so that the workers refuse a batch together."""
        indices, length = np.asarray(batch), len(self.dataset)
        if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
            raise ValueError(
                "A batch_sampler must yield lists of one or more integers, not "
                f"{reprlib.repr(batch)}."
            )
        if (outside := indices[(indices < 0) | (indices >= length)]).size:
            raise IndexError(
                f"The batch_sampler gave index {outside[0]}, but the data set has {length} samples."
            )
        return indices.astype(np.int64)


@dataclass
class _Batch:
    dataset: Dataset
    indices: np.ndarray
    collate_fn: Callable[[list[Any]], Any] | None
    audits: Sequence[_Audit]

    @functools.cached_property
    def _whole(self) -> Any:
        if self.collate_fn is None:
            return read_batch(self.dataset, self.indices)
        return self.collate_fn([self.dataset[index] for index in self.indices.tolist()])

    def whole_tensors(self) -> Any:
        return map_leaves(lambda field, path: _tensor(field), self._whole)

    def dealt_tensors(self, rank: int, workers: int) -> Any:
        placement = deal(len(self.indices), workers)
        span = placement.span(rank)

        def dealt(rows: np.ndarray, path: str) -> Tensor:
            dtypes.as_dtype(rows.dtype)
            read = functools.partial(self._field, path)
            return Tensor(Dealt(rows, placement, read, self._digest), Firmness.ARRAY)

        if self.collate_fn is None:
            mine = self.indices[span]
            # A worker with no rows still has to learn what a row looks like.
            own = read_batch(self.dataset, mine if len(mine) else self.indices[:1])
            if all(map(_is_numeric, leaves(own).values())):
                return map_leaves(lambda rows, path: dealt(rows[: len(mine)], path), own)

        def cut(field: Any, path: str) -> Any:
            """Dealt although it is all here, since steps then compare the workers' indices."""
            has_rows = _is_numeric(field) and field.shape[:1] == self.indices.shape
            return dealt(field[span], path) if has_rows else _tensor(field)

        return map_leaves(cut, self._whole)

    def _field(self, path: str) -> np.ndarray:
        return leaves(self._whole)[path]

    def _digest(self) -> int:
        return self._checksum

    @functools.cached_property
    def _checksum(self) -> int:
        arrays = [self.indices]
        if rows := max(audit.take() for audit in self.audits):
            audited = (
                self._whole if self.collate_fn else read_batch(self.dataset, self.indices[:rows])
            )
            arrays += filter(_is_numeric, leaves(audited).values())
        return hash((len(self.dataset), *map(full_digest, arrays)))


def local(array: TensorLike) -> Tensor:
    """Mark rows as this worker's own part of the batch: a step joins the parts in rank order."""
    if is_ragged(array) or (isinstance(array, Tensor) and array._lengths is not None):
        raise TypeError(
            "dpt.io.local takes one array, not a ragged batch. Give every worker the whole list, "
            "or pad this worker's samples to a length that all workers share."
        )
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
