"""Cuts a stream into batches, and finds the way back to one of them.

A stream is read in blocks of whole batches, and shuffled within each block. So the stream's state
at the start of a block is all that a checkpoint needs, however many samples are waiting in memory.
"""

import collections
import copy
import itertools
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.io.batches import Bookmark, Draw, is_numeric
from dpt.io.buffers import copied
from dpt.io.samplers import BatchSampler
from dpt.runtime.nesting import leaves


@dataclass
class Stream:
    dataset: Any
    batch_size: int
    """Of a local stream, this worker's share."""
    drop_last: bool
    shuffle_buffer: int | None

    @property
    def keeps_state(self) -> bool:
        return hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "set_state_dict")

    def batch_count(self) -> int:
        return len(BatchSampler(self.dataset, None, False, self.batch_size, self.drop_last))

    def state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self.keeps_state else None

    def set_state(self, state: Any) -> None:
        if self.keeps_state and state is not None:
            self.dataset.set_state_dict(copy.deepcopy(state))

    def draws(self, key: tuple[int, ...], done: int, bookmark: Bookmark) -> Iterator[Draw]:
        """The batches after the first `done`. A stream that keeps a state is at the bookmark's."""
        start = bookmark.start if self.keeps_state and bookmark.state is not None else 0
        draws = self._draws_from(start, key)
        last = collections.deque(itertools.islice(draws, done - start // self.batch_size), 1)
        if (last[0].bookmark.checksum if last and last[0].bookmark else 0) != bookmark.checksum:
            warnings.warn(
                f"The stream's batch {done} is not the one from before it was saved, so this epoch "
                "may repeat or skip samples. Seed the stream and keep shuffle_buffer as it was; a "
                "state_dict must count a sample before it is yielded.",
                RuntimeWarning,
                stacklevel=1,
            )
        yield from draws

    def _draws_from(self, start: int, key: tuple[int, ...]) -> Iterator[Draw]:
        size = self.batch_size
        block_size = -(-(self.shuffle_buffer or 1) // size) * size
        before = self.state()
        samples = map(copied, self.dataset)  # a stream may refill the array that it yielded
        while block := dict(enumerate(itertools.islice(samples, block_size), start)):
            after, numbers = self.state(), np.arange(start, start + len(block))
            if self.shuffle_buffer:
                np.random.default_rng((*key, start)).shuffle(numbers)
            for first in range(0, len(numbers), size):
                indices = numbers[first : first + size]
                if len(indices) == size or not self.drop_last:
                    chosen = {number: block.pop(number) for number in indices.tolist()}
                    bookmark = Bookmark(start, before, _checksum(chosen[indices[0]]))
                    yield Draw(chosen, indices, bookmark, after)
            if len(numbers) < block_size:  # asked again, some iterators would start over
                return
            start, before = start + block_size, after


def _checksum(sample: Any) -> int:
    """Of its numbers and text. Other objects have no bytes that two processes would share."""
    checksum = 0
    for field in leaves(sample).values():
        for part in field if isinstance(field, list) else [field]:
            if isinstance(part, str):
                checksum = zlib.crc32(part.encode(errors="replace"), checksum)
            elif isinstance(part, bytes):
                checksum = zlib.crc32(part, checksum)
            elif is_numeric(array := np.asarray(part)):
                checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
