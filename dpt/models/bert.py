"""BERT: an encoder with learned positions, and a layer norm after each part of a block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import dpt
from dpt import Tensor, nn
from dpt.models.config import (
    Chance,
    Depth,
    Flag,
    Off,
    OptionalChance,
    Positive,
    Settings,
    Size,
    Token,
    one_of,
    parse,
    require_multiple,
)
from dpt.models.padding import Tokens
from dpt.models.parts import (
    ACTIVATIONS,
    BLANK,
    Activation,
    FeedForward,
    SelfAttention,
    Table,
    linear,
    token_ids,
    token_mask,
)
from dpt.models.pretrained import ANSWERS, FEATURES, MASKS, TEXT, TOKENS, PretrainedModel
from dpt.nn import functional as F


@dataclass(frozen=True)
class BertConfig:
    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    pad_token_id: Token = 0
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Chance = 0.1
    attention_probs_dropout_prob: Chance = 0.1
    classifier_dropout: OptionalChance = None
    layer_norm_eps: Positive = 1e-12
    initializer_range: Positive = 0.02
    tie_word_embeddings: Flag = True
    position_embedding_type: Annotated[str | None, one_of("absolute", None)] = "absolute"
    is_decoder: Off = False
    is_causal: Off = False

    # What sets BERT's relatives apart. No config.json says it.
    has_token_types = True
    drops_attention_output = True
    counts_positions_from_padding = False

    def __post_init__(self) -> None:
        heads = self.num_attention_heads
        require_multiple("hidden size", self.hidden_size, "number of heads", heads)


class Block(nn.Layer):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, p = config.hidden_size, config.hidden_dropout_prob
        self.attention = SelfAttention(
            width, config.num_attention_heads, config.attention_probs_dropout_prob
        )
        self.attention_dropout = nn.Dropout(p if config.drops_attention_output else 0)
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = FeedForward(width, config.intermediate_size, config.hidden_act)
        self.mlp_dropout = nn.Dropout(p)
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.attention_norm(x + self.attention_dropout(self.attention(x, mask)))
        return self.mlp_norm(x + self.mlp_dropout(self.mlp(x)))


class Encoder(nn.Layer):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, padding = config.hidden_size, config.pad_token_id
        # RoBERTa gives padding the position of its id, and counts the other tokens on from there.
        offset = padding if config.counts_positions_from_padding else None
        self.most_tokens = config.max_position_embeddings - (0 if offset is None else offset + 1)
        self.words = Table(config.vocab_size, width, padding)
        self.positions = Table(config.max_position_embeddings, width, offset)
        self.token_types = Table(config.type_vocab_size, width) if config.has_token_types else None
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.blocks = nn.LayerList(Block(config) for _ in range(config.num_hidden_layers))

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
        *,
        needed: Any = None,
    ) -> Tensor:
        """Given `needed`, the padding's hidden states are zeros but where that is True."""
        ids = token_ids(input_ids, self.most_tokens if position_ids is None else None)
        tokens = Tokens(token_mask(attention_mask, ids), needed, self.words.weight.dtype)
        positions = self.positions_of(ids) if position_ids is None else position_ids
        x = self.words(tokens.pack(ids))
        if self.token_types is not None:
            types, kinds = self.token_types, tokens.pack(token_type_ids)
            x = x + (types.weight[0] if kinds is None else types(kinds))
        x = self.dropout(self.norm(x + self.positions(tokens.pack(positions))))
        for block in self.blocks:
            x = block(x, tokens.keys)
        return tokens.unpack(x)

    def positions_of(self, ids: Tensor) -> Tensor:
        if (padding := self.positions.padding_id) is None:
            return dpt.arange(dpt.shape(ids)[1])
        is_token = (ids != padding).astype("int64")
        return is_token.cumsum(1) * is_token + padding


class WordScores(nn.Layer):
    """The last layer of a masked language model, whose weight is usually the word embedding."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, words = config.hidden_size, config.vocab_size
        self.bias = self.create_parameter([words], BLANK)
        self.decoder = None if config.tie_word_embeddings else linear(width, words)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        if self.decoder is not None:  # it has a bias of its own, and checkpoints keep both
            return self.decoder(x)
        return dpt.matmul(x, embedding, transpose_y=True) + self.bias


def architectures(stem: str) -> dict[str, str]:
    return {
        FEATURES: f"{stem}Model",
        TEXT: f"{stem}ForSequenceClassification",
        TOKENS: f"{stem}ForTokenClassification",
        ANSWERS: f"{stem}ForQuestionAnswering",
        MASKS: f"{stem}ForMaskedLM",
    }


class Bert(PretrainedModel):
    base: Encoder
    _architectures = architectures("Bert")
    _first_token_layer = "pooler"
    _head_activation: ClassVar[str | None] = None
    _config_class: ClassVar[type] = BertConfig
    _prefix = "bert."
    _unused_keys = r"position_ids$|pooler\.dense\.|^cls\.seq_relationship\.|\.decoder\.bias$"
    _keys: ClassVar[Mapping[str, str]] = {
        "base.words": "*embeddings.word_embeddings",
        "base.positions": "*embeddings.position_embeddings",
        "base.token_types": "*embeddings.token_type_embeddings",
        "base.norm": "*embeddings.LayerNorm",
        "base.blocks.#.attention.query": "*encoder.layer.#.attention.self.query",
        "base.blocks.#.attention.key": "*encoder.layer.#.attention.self.key",
        "base.blocks.#.attention.value": "*encoder.layer.#.attention.self.value",
        "base.blocks.#.attention.output": "*encoder.layer.#.attention.output.dense",
        "base.blocks.#.attention_norm": "*encoder.layer.#.attention.output.LayerNorm",
        "base.blocks.#.mlp.up": "*encoder.layer.#.intermediate.dense",
        "base.blocks.#.mlp.down": "*encoder.layer.#.output.dense",
        "base.blocks.#.mlp_norm": "*encoder.layer.#.output.LayerNorm",
        "pooler": "*pooler.dense",
        "classifier": "classifier",
        "spans": "qa_outputs",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "word_scores": "cls.predictions",
        "word_scores.decoder": "cls.predictions.decoder",
    }

    def __init__(self, settings: Settings, task: str, num_labels: int) -> None:
        super().__init__(settings, task, num_labels)
        config: BertConfig = parse(self._config_class, settings, self._config_names)
        width, self._initializer_range = config.hidden_size, config.initializer_range
        self.base = Encoder(config)
        self.dropout = nn.Dropout(self._head_dropout(config))
        if task == FEATURES and "pooler" in self._keys:
            self.pooler = linear(width, width)
        elif task == TEXT:
            setattr(self, self._first_token_layer, linear(width, width))
        if task in (TEXT, TOKENS):
            self.classifier = linear(width, num_labels)
        elif task == ANSWERS:
            self.spans = linear(width, 2)
        elif task == MASKS:
            self.transform = linear(width, width)
            self.activation = self._head_activation or config.hidden_act
            self.transform_norm = nn.LayerNorm(width, config.layer_norm_eps)
            self.word_scores = WordScores(config)
            if config.tie_word_embeddings:
                self._tied_paths = "base.words", "word_scores.decoder"

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
    ) -> Any:
        x = self._hidden_states(input_ids, attention_mask, token_type_ids, position_ids)
        if self.task == TEXT:
            return self.classifier(self.dropout(self._pool(x[:, 0])))
        if self.task == TOKENS:
            return self.classifier(self.dropout(x))
        if self.task == ANSWERS:
            return tuple(self.spans(self.dropout(x)).unbind(-1))
        if self.task == MASKS:
            x = self.transform_norm(ACTIVATIONS[self.activation](self.transform(x)))
            return self.word_scores(x, self.base.words.weight)
        return x

    def _pool(self, first: Tensor) -> Tensor:
        return F.tanh(self.pooler(first))

    def _head_dropout(self, config: Any) -> float:
        if self.task == ANSWERS:
            return 0
        given = config.classifier_dropout
        return config.hidden_dropout_prob if given is None else given
