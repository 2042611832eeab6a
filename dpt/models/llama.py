"""Llama: rotary positions, grouped-query attention, RMS norms and a gated feed-forward layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

import dpt
from dpt import Tensor, nn
from dpt.inference import ModelError
from dpt.models.config import (
    Chance,
    Depth,
    Flag,
    Off,
    On,
    OptionalSize,
    Positive,
    Rule,
    Size,
    Token,
    one_of,
    optional,
    parse,
    require_multiple,
)
from dpt.models.decoder import Attend, Decoder
from dpt.models.language_model import LanguageModel
from dpt.models.parts import ACTIVATIONS, Activation, Table, linear, split_heads
from dpt.models.pretrained import FEATURES, GENERATION, TEXT

_WIDEST_HEAD = 4096

Options = Annotated[dict[str, Any] | None, optional(Rule(lambda x: isinstance(x, dict), "a dict"))]
Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of each position's angles, [..., 1, head width / 2]."""


@dataclass(frozen=True)
class RopeConfig:
    rope_theta: Positive = 10000.0
    rope_type: Annotated[str, one_of("default", "linear", "llama3")] = "default"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 2048
    partial_rotary_factor: Annotated[float | None, one_of(1, None)] = None

    def frequencies(self, width: int) -> np.ndarray:
        plain = float(self.rope_theta) ** -(np.arange(0, width, 2) / width)
        if self.rope_type != "llama3":
            return plain / (self.factor if self.rope_type == "linear" else 1)
        # Slow rotations are slowed by the factor, fast ones are kept, and the rest are blended.
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return plain * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    num_key_value_heads: OptionalSize = None
    head_dim: OptionalSize = None
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: OptionalSize = None
    pad_token_id: Token = None
    hidden_act: Activation = "silu"
    attention_dropout: Chance = 0.0
    attention_bias: Flag = False
    mlp_bias: Flag = False
    rms_norm_eps: Positive = 1e-6
    initializer_range: Positive = 0.02
    tie_word_embeddings: Flag = False
    rope_theta: Positive = 10000.0
    rope_scaling: Options = None
    rope_parameters: Options = None
    rope_interleaved: Off = False
    is_causal: On = True
    partial_rotary_factor: Annotated[float | None, one_of(1, None)] = None

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        require_multiple("num_attention_heads", heads, "num_key_value_heads", self.key_heads)
        if self.head_width % 2 or not 0 < self.head_width <= _WIDEST_HEAD:
            raise ModelError(
                f"The config's heads are {self.head_width} wide, but rotary positions need an even "
                f"width of at most {_WIDEST_HEAD}."
            )

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeConfig:
        """Older configs have it in two options, and call its kind "type"."""
        given = self.rope_scaling or self.rope_parameters or {}
        older = {"rope_theta": self.rope_theta, "rope_type": given.get("type", "default")}
        length = "original_max_position_embeddings"
        trained = self.original_max_position_embeddings or given.get(length)
        return parse(RopeConfig, older | given | {length: trained or self.max_position_embeddings})


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), (part.astype(x.dtype) for part in rotation)
    return dpt.concat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.heads, self.key_heads = config.num_attention_heads, config.key_heads
        self.dropout = config.attention_dropout
        width, head, bias = config.hidden_size, config.head_width, config.attention_bias
        self.query = linear(width, self.heads * head, bias)
        self.key, self.value = (linear(width, self.key_heads * head, bias) for _ in range(2))
        self.output = linear(self.heads * head, width, bias)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        q = rotate(split_heads(self.query(x), self.heads), rotation)
        k = rotate(split_heads(self.key(x), self.key_heads), rotation)
        v = split_heads(self.value(x), self.key_heads)
        return self.output(attend(q, k, v, self.dropout if self.training else 0).flatten(-2))


class GatedFeedForward(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate, self.up = linear(width, inner, bias), linear(width, inner, bias)
        self.down, self.activation = linear(inner, width, bias), config.hidden_act

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ACTIVATIONS[self.activation](self.gate(x)) * self.up(x))


class Block(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedFeedForward(config)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation, attend)
        return x + self.mlp(self.mlp_norm(x))


class LlamaDecoder(Decoder):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.key_shape = config.key_heads, config.head_width
        self.words = Table(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.blocks = nn.LayerList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        # Not a buffer, since `astype` would round it with the weights.
        self.frequencies = tuple(config.rope.frequencies(config.head_width).tolist())

    def decode(self, ids: Tensor, positions: Any, attend: Attend) -> Tensor:
        angles = dpt.unsqueeze(positions, [-1, -1]) * dpt.to_tensor(self.frequencies)
        x, rotation = self.words(ids), (angles.cos(), angles.sin())
        for block in self.blocks:
            x = block(x, rotation, attend)
        return self.norm(x)


class Llama(LanguageModel):
    _architectures: ClassVar[Mapping[str, str]] = {
        FEATURES: "LlamaModel",
        GENERATION: "LlamaForCausalLM",
        TEXT: "LlamaForSequenceClassification",
    }
    _config_class, _decoder_class = LlamaConfig, LlamaDecoder
    _prefix = "model."
    _unused_keys = r"rotary_emb\.inv_freq$"
    _keys: ClassVar[Mapping[str, str]] = {
        "base.words": "*embed_tokens",
        "base.blocks.#.attention_norm": "*layers.#.input_layernorm",
        "base.blocks.#.attention.query": "*layers.#.self_attn.q_proj",
        "base.blocks.#.attention.key": "*layers.#.self_attn.k_proj",
        "base.blocks.#.attention.value": "*layers.#.self_attn.v_proj",
        "base.blocks.#.attention.output": "*layers.#.self_attn.o_proj",
        "base.blocks.#.mlp_norm": "*layers.#.post_attention_layernorm",
        "base.blocks.#.mlp.gate": "*layers.#.mlp.gate_proj",
        "base.blocks.#.mlp.up": "*layers.#.mlp.up_proj",
        "base.blocks.#.mlp.down": "*layers.#.mlp.down_proj",
        "base.norm": "*norm",
        **LanguageModel._head_keys,
    }
