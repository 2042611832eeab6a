"""The heads of a decoder, which predict the next token or classify a text by its last."""

from collections.abc import Mapping
from typing import Any, ClassVar

import dpt
from dpt import Tensor
from dpt.models.config import Settings, parse
from dpt.models.decoder import Decoder
from dpt.models.generation import Generator
from dpt.models.parts import linear, token_ids
from dpt.models.pretrained import GENERATION, TEXT, PretrainedModel


class LanguageModel(PretrainedModel):
    base: Decoder
    _decoder_class: ClassVar[Any]
    _head_keys: ClassVar[Mapping[str, str]] = {"lm_head": "lm_head", "classifier": "score"}

    def __init__(self, settings: Settings, task: str, num_labels: int) -> None:
        super().__init__(settings, task, num_labels)
        config: Any = parse(self._config_class, settings)
        self._initializer_range, self._padding_id = config.initializer_range, config.pad_token_id
        self.base = self._decoder_class(config)
        self._generator = Generator(self.base, self._word_scores) if task == GENERATION else None
        words, width = self.base.words.weight.shape
        if task == TEXT:
            self.classifier = linear(width, num_labels, bias=False)
        elif task == GENERATION and config.tie_word_embeddings:
            self._tied_paths = "base.words", "lm_head"
        elif task == GENERATION:
            self.lm_head = linear(width, words, bias=False)

    def forward(
        self, input_ids: Any, attention_mask: Any = None, position_ids: Any = None
    ) -> Tensor:
        x = self._hidden_states(input_ids, attention_mask, position_ids)
        if self.task == TEXT:
            return self.classifier(self._at_last_token(x, input_ids, attention_mask))
        return self._word_scores(x) if self.task == GENERATION else x

    def _word_scores(self, x: Tensor) -> Tensor:
        if self._tied_paths:
            return dpt.matmul(x, self.base.words.weight, transpose_y=True)
        return self.lm_head(x)

    def _at_last_token(self, x: Tensor, ids: Any, mask: Any) -> Tensor:
        if self._padding_id is None and mask is None:
            return x[:, -1]
        last = self._pooled_position(token_ids(ids), mask)
        return x.take_along_axis(last.unsqueeze(2), 1).squeeze(1)

    def _pooled_position(self, ids: Tensor, mask: Any) -> Tensor:
        """As in `transformers`, the config's pad_token_id says what is padding, if it has one."""
        has_id = self._padding_id is not None
        is_token = dpt.not_equal(ids, self._padding_id) if has_id else dpt.not_equal(mask, 0)
        return (dpt.arange(dpt.shape(ids)[1]) * is_token).argmax(1, keepdim=True)
