"""Moves rows of state into and out of the workers' shards, without the whole being anywhere."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from collectives import CollectiveError
from collectives.group import ProcessGroup, Tag
from dpt.backends import exchange
from dpt.ir.placement import Sharded
from dpt.tensor.device import Device
from dpt.tensor.lazy import row_blocks
from dpt.tensor.storage import Storage

_SHORTEST_VECTOR = 2**16


def is_worth_sharding(shape: Sequence[int]) -> bool:
    """Short vectors are not, since each would cost a step three collectives."""
    return math.prod(shape) >= (1 if len(shape) > 1 else _SHORTEST_VECTOR)


def scatter_rows(
    group: ProcessGroup,
    device: Device,
    whole: Storage,
    shards: Mapping[int, Storage],
    split: Sharded,
) -> None:
    """Fill all workers' shards from rank 0's value, a block at a time."""
    for block in row_blocks(whole.shape):
        shape = (block.stop - block.start, *whole.shape[1:])
        rows = np.empty(shape, whole.dtype) if group.rank else whole.rows(block)
        group.broadcast(rows)
        for i, shard in shards.items():
            target, source = _overlap(split.span(i), block)
            with device.working():
                shard.buffer(device)[target] = device.upload(rows[source])
            shard.changed()


def gather_rows(
    group: ProcessGroup, device: Device, shards: Mapping[int, Storage], split: Sharded, span: slice
) -> np.ndarray:
    parts = [x.buffer(device)[_overlap(split.span(i), span)[0]] for i, x in shards.items()]
    with device.working():
        return exchange.all_gather(group, [device.download(x) for x in parts], axis=0)


def agree_on_read(group: ProcessGroup, number: int, span: slice) -> None:
    """Workers that read different weights of one shape must not be given a mixture of them."""
    try:
        group.handshake(Tag.SHARDED_READ, b"", f"#{number}, rows {span.start} to {span.stop}")
    except CollectiveError as error:
        error.add_note(
            "With shard_parameters each worker has only its rows of a weight. Whatever reads one "
            "outside a step, as saving, printing and eager code do, must run on every rank."
        )
        raise


def _overlap(shard: slice, span: slice) -> tuple[slice, slice]:
    """The rows that both have, counted from the start of each."""
    start = max(shard.start, span.start)
    stop = max(start, min(shard.stop, span.stop))
    return slice(start - shard.start, stop - shard.start), slice(
        start - span.start, stop - span.start
    )
