"""The vision transformer: an encoder over an image's patches and a class token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import dpt
from dpt import Tensor, nn
from dpt.inference import ModelError
from dpt.models.config import (
    LARGEST_SIZE,
    Chance,
    Depth,
    Flag,
    Off,
    OptionalSize,
    Positive,
    Settings,
    Size,
    parse,
    require_multiple,
)
from dpt.models.parts import BLANK, Activation, FeedForward, SelfAttention, linear
from dpt.models.pretrained import FEATURES, IMAGES, PretrainedModel

# `transformers` has renamed these layers since it fixed the keys, and `peft` goes by the new names.
_NEW_NAMES = {
    "encoder.layer.": "layers.",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


@dataclass(frozen=True)
class VitConfig:
    image_size: Size = 224
    patch_size: Size = 16
    num_channels: Size = 3
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    pooler_output_size: OptionalSize = None
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Chance = 0.0
    attention_probs_dropout_prob: Chance = 0.0
    qkv_bias: Flag = True
    layer_norm_eps: Positive = 1e-12
    initializer_range: Positive = 0.02
    is_causal: Off = False

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        require_multiple("hidden_size", self.hidden_size, "num_attention_heads", heads)
        if self.patch_size > self.image_size:
            raise ModelError("The config's patch_size is larger than its image_size.")
        patches = (self.image_size // self.patch_size) ** 2
        if max(patches, self.num_channels * self.patch_size**2) > LARGEST_SIZE:
            raise ModelError(
                f"The config's image_size, patch_size and num_channels give over {LARGEST_SIZE:,} "
                "patches, or values in a patch."
            )


class Embedding(nn.Layer):
    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        width, patch, self.size = config.hidden_size, config.patch_size, config.image_size
        self.patches = nn.Conv2D(config.num_channels, width, patch, patch, weight_attr=BLANK)
        self.cls_token = self.create_parameter([1, 1, width], BLANK)
        tokens = (self.size // patch) ** 2 + 1
        self.position_embeddings = self.create_parameter([1, tokens, width], BLANK)

    def forward(self, images: Any) -> Tensor:
        if list(images.shape[2:]) != [self.size, self.size]:
            raise ValueError(
                f"This model takes images of [batch, channels, {self.size}, {self.size}], not of "
                f"{list(images.shape)}."
            )
        patches = self.patches(images).flatten(2).transpose([0, 2, 1])
        first = self.cls_token.expand([dpt.shape(patches)[0], -1, -1])
        return dpt.concat([first, patches], 1) + self.position_embeddings


class Block(nn.Layer):
    def __init__(self, config: VitConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.attention = SelfAttention(
            width, heads, config.attention_probs_dropout_prob, config.qkv_bias
        )
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = FeedForward(width, config.intermediate_size, config.hidden_act)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Vit(PretrainedModel):
    _architectures: ClassVar[Mapping[str, str]] = {
        FEATURES: "ViTModel",
        IMAGES: "ViTForImageClassification",
    }
    _config_class = VitConfig
    _prefix = "vit."
    _unused_keys = r"pooler\.dense\.|\.mask_token$"
    _keys: ClassVar[Mapping[str, str]] = {
        "base.embedding": "*embeddings",
        "base.embedding.patches": "*embeddings.patch_embeddings.projection",
        "base.blocks.#.attention_norm": "*encoder.layer.#.layernorm_before",
        "base.blocks.#.attention.query": "*encoder.layer.#.attention.attention.query",
        "base.blocks.#.attention.key": "*encoder.layer.#.attention.attention.key",
        "base.blocks.#.attention.value": "*encoder.layer.#.attention.attention.value",
        "base.blocks.#.attention.output": "*encoder.layer.#.attention.output.dense",
        "base.blocks.#.mlp_norm": "*encoder.layer.#.layernorm_after",
        "base.blocks.#.mlp.up": "*encoder.layer.#.intermediate.dense",
        "base.blocks.#.mlp.down": "*encoder.layer.#.output.dense",
        "base.norm": "*layernorm",
        "pooler": "*pooler.dense",
        "classifier": "classifier",
    }

    def __init__(self, settings: Settings, task: str, num_labels: int) -> None:
        super().__init__(settings, task, num_labels)
        config = parse(VitConfig, settings)
        width, self._initializer_range = config.hidden_size, config.initializer_range
        self.base = nn.Sequential(
            ("embedding", Embedding(config)),
            ("dropout", nn.Dropout(config.hidden_dropout_prob)),
            ("blocks", nn.Sequential(*(Block(config) for _ in range(config.num_hidden_layers)))),
            ("norm", nn.LayerNorm(width, config.layer_norm_eps)),
        )
        if task == IMAGES:
            self.classifier = linear(width, num_labels)
        else:
            self.pooler = linear(width, config.pooler_output_size or width)

    def forward(self, pixel_values: Any) -> Tensor:
        x = self.base(pixel_values)
        return self.classifier(x[:, 0]) if self.task == IMAGES else x

    def _names_of(self, path: str) -> list[str]:
        (old,) = (new,) = super()._names_of(path)
        for before, after in _NEW_NAMES.items():
            new = new.replace(before, after)
        return [new, old]
