"""What GPT-2 and Llama have in common below their heads."""

from collections.abc import Callable
from typing import Any

import dpt
from dpt import Tensor, nn
from dpt.models.padding import Tokens
from dpt.models.parts import Table, token_ids, token_mask
from dpt.nn import functional as F

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Causal attention, given queries, keys, values and a dropout rate. Each block calls it once."""


class Decoder(nn.Layer):
    """Blocks in which each position sees those before it. A family defines `decode`."""

    words: Table
    blocks: nn.LayerList
    key_shape: tuple[int, int]
    """The heads and the width of one token's keys in a block, and of its values."""
    most_tokens: int | None = None

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        *,
        needed: Any = None,
    ) -> Tensor:
        """Given `needed`, the padding's hidden states are zeros but where that is True."""
        ids = token_ids(input_ids, self.most_tokens if position_ids is None else None)
        if position_ids is None:
            position_ids = dpt.arange(dpt.shape(ids)[1]).unsqueeze(0)
        tokens = Tokens(token_mask(attention_mask, ids), needed, self.words.weight.dtype)

        def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, tokens.keys, dropout, is_causal=True)

        return tokens.unpack(self.decode(tokens.pack(ids), tokens.pack(position_ids), attend))

    def decode(self, ids: Tensor, positions: Any, attend: Attend) -> Tensor:
        raise NotImplementedError
