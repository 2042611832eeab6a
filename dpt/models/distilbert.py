"""DistilBERT: BERT with no token types and other heads, under other names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import dpt
from dpt import Tensor, nn
from dpt.models.bert import Bert, BertConfig, architectures
from dpt.models.config import Chance, Depth, Flag
from dpt.models.pretrained import ANSWERS, TEXT
from dpt.nn import functional as F


@dataclass(frozen=True)
class DistilBertConfig(BertConfig):
    num_hidden_layers: Depth = 6
    seq_classif_dropout: Chance = 0.2
    qa_dropout: Chance = 0.1
    sinusoidal_pos_embds: Flag = False

    has_token_types = drops_attention_output = False


class DistilBert(Bert):
    _architectures = architectures("DistilBert")
    _config_class = DistilBertConfig
    _aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    }
    _config_names: ClassVar[Mapping[str, str]] = {
        **_aliases,
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "layer_norm_eps": "",  # it is fixed
    }
    _prefix = "distilbert."
    _unused_keys = r"position_ids$"
    _keys: ClassVar[Mapping[str, str]] = {
        "base.words": "*embeddings.word_embeddings",
        "base.positions": "*embeddings.position_embeddings",
        "base.norm": "*embeddings.LayerNorm",
        "base.blocks.#.attention.query": "*transformer.layer.#.attention.q_lin",
        "base.blocks.#.attention.key": "*transformer.layer.#.attention.k_lin",
        "base.blocks.#.attention.value": "*transformer.layer.#.attention.v_lin",
        "base.blocks.#.attention.output": "*transformer.layer.#.attention.out_lin",
        "base.blocks.#.attention_norm": "*transformer.layer.#.sa_layer_norm",
        "base.blocks.#.mlp.up": "*transformer.layer.#.ffn.lin1",
        "base.blocks.#.mlp.down": "*transformer.layer.#.ffn.lin2",
        "base.blocks.#.mlp_norm": "*transformer.layer.#.output_layer_norm",
        "pre_classifier": "pre_classifier",
        "classifier": "classifier",
        "spans": "qa_outputs",
        "transform": "vocab_transform",
        "transform_norm": "vocab_layer_norm",
        "word_scores": "vocab_projector",
        "word_scores.decoder": "vocab_projector",
    }
    _first_token_layer = "pre_classifier"
    pre_classifier: nn.Linear

    def _pool(self, first: Tensor) -> Tensor:
        return F.relu(self.pre_classifier(first))

    def _first_values(self, path: str, weight: Tensor) -> Tensor:
        """Sinusoidal positions only start so. They are trained and saved like any others."""
        if path != "base.positions" or not self.config.get("sinusoidal_pos_embds"):
            return super()._first_values(path, weight)
        positions, columns = np.indices(weight.shape)
        angles = positions / 10000 ** (columns // 2 * 2 / weight.shape[1])
        return dpt.to_tensor(np.where(columns % 2, np.cos(angles), np.sin(angles)), weight.dtype)

    def _head_dropout(self, config: Any) -> float:
        own = {TEXT: config.seq_classif_dropout, ANSWERS: config.qa_dropout}
        return own.get(self.task, config.hidden_dropout_prob)
