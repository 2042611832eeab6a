"""Rows that the user split among the workers, and the batches that they make together."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from collectives.group import Tag
from collectives.world import connect
from dpt.distributed import get_rank, get_world_size
from dpt.io.batches import Draw, as_field, is_numeric, map_fields, whole_tensors
from dpt.io.buffers import copied
from dpt.io.position import Batches
from dpt.io.reading import Reader
from dpt.io.shards import FAILED, layout_of, raise_together
from dpt.runtime.feeds import Local
from dpt.tensor import dtypes
from dpt.tensor.foreign import as_array
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Strength, Tensor, TensorLike

_SHARE = struct.Struct("qq")  # a count of samples, and a checksum of their layout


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


def read_share(reader: Reader, draw: Draw) -> tuple[Draw, list[Any] | Exception]:
    """An error waits for the workers to meet, so that they all raise it."""
    try:
        return draw, reader.samples(draw)
    except Exception as error:
        return draw, error


def joined(shares: Iterator[tuple[Draw, Any]], reader: Reader, done: int) -> Batches:
    """Batches from each worker's own samples, until the last worker has run out."""
    comm, rank = connect(), get_rank()
    nothing: tuple[Draw, Any] = Draw({}, np.empty(0, np.int64)), []
    for number, (draw, samples) in enumerate(
        itertools.chain(shares, itertools.repeat(nothing)), done
    ):
        names = [f"{index} of rank {rank}" for index in draw.indices]
        fields, layout = None, FAILED
        if reader.collate_fn is None and isinstance(samples, list) and samples:
            with contextlib.suppress(ValueError):  # it is raised for the whole batch
                layout = layout_of(fields := reader.collate(samples, names))
        notes = comm.handshake(Tag.LOCAL_BATCH, _SHARE.pack(len(names), layout))
        counts, layouts = zip(*map(_SHARE.unpack, notes), strict=True)
        if not any(counts):
            return
        # A collate_fn may pad to the longest, and a worker with no rows must learn their layout.
        if FAILED in layouts or len(set(layouts)) > 1:
            raise_together(samples if isinstance(samples, Exception) else None)
            everyones = comm.all_gather_object(list(zip(samples, names, strict=True)))
            whole, labels = zip(*itertools.chain.from_iterable(everyones), strict=True)
            if reader.collate_fn is not None:
                yield (
                    draw,
                    whole_tensors(reader.collated(functools.partial(copied, list(whole)), number)),
                )
                continue
            start = sum(counts[:rank])
            fields = reader.collate(whole, labels, rows=slice(start, start + len(names)))
        yield draw, map_fields(lambda x, at: local(x) if is_numeric(x) else as_field(x, at), fields)
