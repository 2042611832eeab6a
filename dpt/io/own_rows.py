"""Rows that the user split among the workers, and the batches that they make together."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from collectives.group import Tag
from collectives.world import connect
from dpt.distributed import get_world_size
from dpt.io.batches import Draw, Reader, is_numeric, whole_tensors
from dpt.io.collate import collate
from dpt.io.position import Batches
from dpt.runtime.feeds import Local
from dpt.runtime.nesting import map_leaves
from dpt.tensor import dtypes
from dpt.tensor.foreign import as_array
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Strength, Tensor, TensorLike


def local(array: TensorLike) -> Tensor:
    """Mark rows as this worker's own part of the batch: a step joins the parts in rank order."""
    if is_ragged(array) or (isinstance(array, Tensor) and array._lengths is not None):
        raise TypeError(
            "dpt.io.local takes one array, not a ragged batch. Give every worker the whole list, "
            "or pad this worker's samples to a length that all workers share."
        )
    rows = np.array(as_array(array))
    if not rows.ndim:
        raise ValueError("dpt.io.local takes rows, but was given a single number.")
    rows = np.asarray(rows, dtypes.as_dtype(rows.dtype))
    strength = array._strength if isinstance(array, Tensor) else Strength.ARRAY
    return Tensor(Local(rows) if get_world_size() > 1 else rows, strength)


def joined(shares: Iterator[tuple[Draw, list[Any]]], reader: Reader) -> Batches:
    """Batches from each worker's own samples, until the last worker has run out."""
    comm = connect()
    nothing: tuple[Draw, list[Any]] = Draw({}, np.empty(0, np.int64)), []
    for draw, samples in itertools.chain(shares, itertools.repeat(nothing)):
        counts = comm.gather_counts(Tag.LOCAL_BATCH, len(samples))
        if not any(counts):
            return
        if reader.collate_fn is not None:  # it may pad to the longest, so it must see them all
            everyones = itertools.chain.from_iterable(comm.all_gather_object(samples))
            yield draw, whole_tensors(reader.collate_fn(list(everyones)))
            continue
        examples = samples
        if not all(counts):  # a worker with no rows still has to learn what a row looks like
            borrowed = comm.broadcast_object(samples[:1], counts.index(max(counts)))
            examples = samples or borrowed
        fields = collate(examples, len(samples))
        yield draw, map_leaves(lambda x, path: local(x) if is_numeric(x) else x, fields)
