"""RoBERTa and XLM-RoBERTa: BERT with other positions and heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from dpt import Tensor, nn
from dpt.inference import ModelError
from dpt.models.bert import Bert, BertConfig, architectures
from dpt.models.config import Size, Token
from dpt.models.pretrained import TEXT
from dpt.nn import functional as F


@dataclass(frozen=True)
class RobertaConfig(BertConfig):
    vocab_size: Size = 50265
    pad_token_id: Token = 1

    counts_positions_from_padding = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pad_token_id is None or self.pad_token_id < 0:
            raise ModelError("RoBERTa counts positions from its pad_token_id, so it needs one.")


class Roberta(Bert):
    _architectures = architectures("Roberta")
    _config_class = RobertaConfig
    _prefix = "roberta."
    _keys: ClassVar[Mapping[str, str]] = {
        **Bert._keys,
        "pre_classifier": "classifier.dense",
        "transform": "lm_head.dense",
        "transform_norm": "lm_head.layer_norm",
        "word_scores": "lm_head",
        "word_scores.decoder": "lm_head.decoder",
    }
    _first_token_layer = "pre_classifier"
    _head_activation = "gelu"
    pre_classifier: nn.Linear

    def _key_of(self, path: str, has_prefix: bool | None = None) -> str | None:
        if path == "classifier" and self.task == TEXT:
            return "classifier.out_proj"
        return super()._key_of(path, has_prefix)

    def _pool(self, first: Tensor) -> Tensor:
        return F.tanh(self.pre_classifier(self.dropout(first)))


class XlmRoberta(Roberta):
    _architectures = architectures("XLMRoberta")
