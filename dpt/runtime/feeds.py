"""The kinds of input that a step takes: whole arrays, and batches that arrive in shards."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from collectives import cores
from collectives.group import Tag
from collectives.health import recovery
from collectives.world import connect
from dpt.distributed import get_rank
from dpt.ir.placement import Sharded
from dpt.ir.program import describe
from dpt.tensor.device import to_host
from dpt.tensor.ragged import Ragged
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor

_SAMPLED_ELEMENTS = 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_SAMPLED_FRACTIONS = np.sort(np.arange(_SAMPLED_ELEMENTS) * _GOLDEN_RATIO % 1)


class Unconfirmed(Protocol):
    """A batch whose other rows may yet turn out to be of another type, or unreadable."""

    is_confirmed: bool

    def confirm(self) -> bool:
        """Settle that with the other workers, which must all call this. True if types differed."""


class ShardedBatch:
    """A batch of which this worker holds its own rows. Outside a step it reads the rest."""

    unconfirmed: Unconfirmed | None = None
    is_at_hand = False
    """Whether every worker has read the other rows already, so that a step may take any."""

    def __init__(
        self,
        own: np.ndarray,
        placement: Sharded,
        read: Callable[[], np.ndarray],
        digest: Callable[[], int],
    ) -> None:
        self.own, self.placement, self.read = own, placement, read
        self.digest = digest
        """Something that is equal on workers whose rows come from the same whole batch."""
        self.shape = (sum(placement.counts), *own.shape[1:])
        self.first_row = placement.span(get_rank()).start

    @property
    def dtype(self) -> np.dtype:
        """The whole batch's."""
        if self.unconfirmed and self.unconfirmed.is_confirmed:
            self.confirm()
        return (self.read() if self.unconfirmed else self.own).dtype

    def confirm(self) -> None:
        if self.unconfirmed:
            may_differ = True
            with recovery.dispensable:
                may_differ = self.unconfirmed.confirm()
            if may_differ:
                self.own = self.read()[self.placement.span(get_rank())]
        self.unconfirmed = None


@dataclass
class Local:
    """Rows that the user gave to this worker. Outside a step they are all there is."""

    rows: np.ndarray

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.rows.shape, self.rows.dtype

    def read(self) -> np.ndarray:
        return self.rows

    def join(self) -> "Feed":
        """Learn from the other workers what the whole batch is."""
        group = connect()
        if cores.bitwise_shards():
            return group.all_gather(self.rows)
        row = describe(np.empty((0, *self.shape[1:]), self.dtype)).replace("[0", "[*")
        split = tuple(group.gather_counts(Tag.LOCAL_ROWS, len(self.rows), row))
        return (
            ShardedBatch(self.rows, Sharded(0, split), self.read, int) if sum(split) else self.rows
        )


Feed: TypeAlias = np.ndarray | ShardedBatch | Ragged
"""The array may also be a device's."""


def feed_of(tensor: Tensor, is_step: bool = True) -> Feed:
    """What a run is given for a tensor's elements. Only a step may ask the other workers."""
    tensor._note_use()
    source: Any = tensor._data
    if tensor._lengths is not None:
        return Ragged(source.read(), tensor._lengths._data.read())  # type: ignore[union-attr]
    if isinstance(source, Storage):
        return source.anywhere()
    if not is_step:
        return source.read()
    # In bitwise mode a step must not depend on how its batch arrived, so all arrive whole.
    if isinstance(source, ShardedBatch) and not cores.bitwise_shards():
        # It may wait for a loader's thread, and that for a predictor: so before the step's lock.
        source.confirm()
        source.digest()
        return source
    return source.join() if isinstance(source, Local) else source.read()


def digest_of(feed: Feed, fully: bool) -> int:
    """Equal on workers that bring the same whole batch."""
    if type(feed) is np.ndarray and not fully:
        return sampled_digest(feed)
    if isinstance(feed, ShardedBatch):
        return feed.digest()
    if isinstance(feed, Ragged):
        return digest_of(feed.tokens, fully) ^ zlib.crc32(feed.lengths.tobytes())
    return (full_digest if fully else sampled_digest)(to_host(feed))


def full_digest(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def sampled_digest(array: np.ndarray) -> int:
    """From a few elements, spread so that no row length lines them up."""
    if array.size <= _SAMPLED_ELEMENTS:
        return zlib.crc32(array.tobytes())
    elements = array.ravel() if array.flags.c_contiguous else array.flat
    return zlib.crc32(elements[_sample_positions(array.size)].tobytes())


@functools.lru_cache(maxsize=256)
def _sample_positions(size: int) -> np.ndarray:
    return (_SAMPLED_FRACTIONS * size).astype(np.intp)
