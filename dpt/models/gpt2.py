"""GPT-2: learned positions, and a layer norm before each part of a block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from dpt import Tensor, nn
from dpt.models.config import (
    Chance,
    Depth,
    Flag,
    Off,
    On,
    OptionalSize,
    Positive,
    Size,
    Token,
    require_multiple,
)
from dpt.models.decoder import Attend, Decoder
from dpt.models.language_model import LanguageModel
from dpt.models.parts import Activation, FeedForward, Table, linear, split_heads
from dpt.models.pretrained import FEATURES, GENERATION, TEXT


@dataclass(frozen=True)
class Gpt2Config:
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Depth = 12
    n_head: Size = 12
    n_inner: OptionalSize = None
    pad_token_id: Token = None
    activation_function: Activation = "gelu_new"
    resid_pdrop: Chance = 0.1
    embd_pdrop: Chance = 0.1
    attn_pdrop: Chance = 0.1
    layer_norm_epsilon: Positive = 1e-5
    initializer_range: Positive = 0.02
    tie_word_embeddings: Flag = True
    scale_attn_weights: On = True
    is_causal: On = True
    scale_attn_by_inverse_layer_idx: Off = False

    def __post_init__(self) -> None:
        require_multiple("n_embd", self.n_embd, "n_head", self.n_head)


class Attention(nn.Layer):
    def __init__(self, config: Gpt2Config) -> None:
        super().__init__()
        self.heads, self.dropout = config.n_head, config.attn_pdrop
        self.query_key_value = linear(config.n_embd, 3 * config.n_embd)
        self.output = linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = (split_heads(part, self.heads) for part in self.query_key_value(x).chunk(3, -1))
        return self.output(attend(q, k, v, self.dropout if self.training else 0).flatten(-2))


class Block(nn.Layer):
    def __init__(self, config: Gpt2Config) -> None:
        super().__init__()
        width = config.n_embd
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = FeedForward(width, config.n_inner or 4 * width, config.activation_function)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), attend))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Gpt2Decoder(Decoder):
    def __init__(self, config: Gpt2Config) -> None:
        super().__init__()
        self.most_tokens = config.n_positions
        self.key_shape = config.n_head, config.n_embd // config.n_head
        self.words = Table(config.vocab_size, config.n_embd)
        self.positions = Table(config.n_positions, config.n_embd)
        self.dropout = nn.Dropout(config.embd_pdrop)
        self.blocks = nn.LayerList(Block(config) for _ in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def decode(self, ids: Tensor, positions: Any, attend: Attend) -> Tensor:
        x = self.dropout(self.words(ids) + self.positions(positions))
        for block in self.blocks:
            x = block(x, attend)
        return self.norm(x)


class Gpt2(LanguageModel):
    base: Gpt2Decoder
    _architectures: ClassVar[Mapping[str, str]] = {
        FEATURES: "GPT2Model",
        GENERATION: "GPT2LMHeadModel",
        TEXT: "GPT2ForSequenceClassification",
    }
    _config_class, _decoder_class = Gpt2Config, Gpt2Decoder
    _aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    _prefix = "transformer."
    _stores_transposed = False
    _unused_keys = r"\.attn\.(masked_)?bias$"  # the causal mask
    _keys: ClassVar[Mapping[str, str]] = {
        "base.words": "*wte",
        "base.positions": "*wpe",
        "base.blocks.#.attention_norm": "*h.#.ln_1",
        "base.blocks.#.attention.query_key_value": "*h.#.attn.c_attn",
        "base.blocks.#.attention.output": "*h.#.attn.c_proj",
        "base.blocks.#.mlp_norm": "*h.#.ln_2",
        "base.blocks.#.mlp.up": "*h.#.mlp.c_fc",
        "base.blocks.#.mlp.down": "*h.#.mlp.c_proj",
        "base.norm": "*ln_f",
        **LanguageModel._head_keys,
    }

    def _first_values(self, path: str, weight: Tensor) -> Tensor:
        """What a block adds to the residual stream starts smaller in a deeper model."""
        values = super()._first_values(path, weight)
        is_residual = path.endswith((".output", ".down"))
        return values / (2 * len(self.base.blocks)) ** 0.5 if is_residual else values
