"""Runs a decoder on a few more tokens at a time, keeping the keys and values of those before."""

from collections.abc import Callable

import numpy as np

import dpt
from dpt import Tensor
from dpt.models.decoder import Decoder
from dpt.nn import functional as F

_FEWEST_CHUNKS, _WIDEST_CHUNK = 8, 128


class KeyValueCache:
    """Has `capacity` slots for each row. The rows end in one slot, and begin where they must.

    Positions are inputs, not shapes, so two programs serve all texts that fit: one for a chunk of
    a prompt, and one for a single token.
    """

    def __init__(
        self, decoder: Decoder, head: Callable[[Tensor], Tensor], rows: int, capacity: int
    ) -> None:
        self.decoder, self.head, self.capacity = decoder, head, capacity
        shape, dtype = [rows, capacity, *decoder.key_shape], decoder.words.weight.dtype
        self.blocks = [(dpt.zeros(shape, dtype), dpt.zeros(shape, dtype)) for _ in decoder.blocks]
        self._compiled = dpt.jit.compile(self._advance)

    def read(self, ids: np.ndarray, first_slots: np.ndarray, start: int) -> Tensor:
        """The logits that follow `ids`, whose columns before `start` have been read already."""
        length = ids.shape[1]
        chunk = min(self.capacity // _FEWEST_CHUNKS, _WIDEST_CHUNK)
        width = 1 if length - start == 1 else chunk
        for slot in range(start - (start - length) % width, length, width):
            columns = np.arange(slot, slot + width).clip(0)  # a first chunk may begin before slot 0
            logits = self._compiled(ids[:, columns], first_slots, np.array(slot))
        return logits

    def _advance(self, ids: Tensor, first_slots: Tensor, start: Tensor) -> Tensor:
        width, firsts = ids.shape[1], first_slots.unsqueeze(1)
        slots, new_slots = dpt.arange(self.capacity), start + dpt.arange(width)
        is_seen = (slots >= firsts).unsqueeze([1, 2]) & (slots <= new_slots.unsqueeze(1))
        # The slots after the new ones are written too, since a mask would not hide an old NaN.
        is_kept, columns = (slots < start).unsqueeze([1, 2]), (slots - start).clip(0, width - 1)
        blocks = iter(self.blocks)

        def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
            keys, values = next(blocks)
            for stored, new in [(keys, k), (values, v)]:
                spread = new if width == 1 else new.index_select(columns, 1)
                stored.set_value(dpt.where(is_kept, stored, spread))
            return F.scaled_dot_product_attention(q, keys, values, is_seen)

        return self.head(self.decoder.decode(ids, (new_slots - firsts).clip(0), attend)[:, -1])
