"""Continues a batch of texts, a token at a time."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dpt
from dpt import Tensor, nn
from dpt.models.decoder import Decoder
from dpt.models.generation_options import GenerationOptions
from dpt.models.key_value_cache import KeyValueCache
from dpt.models.parts import token_ids, token_mask

_USUAL_NEW_TOKENS = 20
_FEWEST_SLOTS, _MOST_CACHES = 256, 4
_MOST_SPARE_SLOTS = 512
"""Empty slots take time too, and most texts end well before a generous limit."""


class Generator:
    """Keeps a model's latest caches, and with them their compiled programs."""

    def __init__(self, decoder: Decoder, head: Callable[[Tensor], Tensor]) -> None:
        self._decoder, self._head, self._lock = decoder, head, threading.Lock()
        self._caches: dict[tuple[Any, ...], KeyValueCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._decoder, self._head)

    def generate(
        self, model: nn.Layer, input_ids: Any, attention_mask: Any, options: GenerationOptions
    ) -> Tensor:
        prompts, is_token = _checked_prompts(input_ids, attention_mask, options)
        ids, first_slots = _padded_on_left(prompts, is_token)
        count = self._most_new_tokens(options, prompts.shape[1], ids.shape[1])
        with self._lock, _in_inference_mode(model), dpt.no_grad():
            columns = list(self._columns(ids, first_slots, count, options))
        return dpt.to_tensor(np.column_stack([prompts, *columns]))

    def _columns(
        self, ids: np.ndarray, first_slots: np.ndarray, count: int, options: GenerationOptions
    ) -> Iterator[np.ndarray]:
        """The next token of every row, until all have ended."""
        endings, has_ended = options.endings, np.zeros(len(ids), bool)
        filler = options.pad_token_id if options.pad_token_id is not None else [*endings, 0][0]
        cache, start = None, 0
        for left in range(count if len(ids) else 0, 0, -1):
            if cache is None or ids.shape[1] > cache.capacity:
                slots = ids.shape[1] + min(left - 1, _MOST_SPARE_SLOTS)
                cache, start = self._cache(len(ids), slots), 0
            logits = np.array(cache.read(ids, first_slots, start), np.float32)
            if not np.isfinite(logits.max(1)).all():
                raise FloatingPointError("The model's logits are not finite. Check its weights.")
            texts = [row[first:] for row, first in zip(ids, first_slots, strict=True)]
            tokens = options.choose(logits, texts)
            yield np.where(has_ended, filler, tokens)
            has_ended |= np.isin(tokens, endings)
            if has_ended.all():
                return
            ids, start = np.column_stack([ids, tokens]), ids.shape[1]

    def _cache(self, rows: int, slots: int) -> KeyValueCache:
        capacity = max(_FEWEST_SLOTS, 1 << (slots - 1).bit_length())
        key = rows, capacity, self._decoder.words.weight.dtype
        cache = self._caches.pop(key, None)
        if len(self._caches) == _MOST_CACHES:
            del self._caches[next(iter(self._caches))]
        self._caches[key] = cache or KeyValueCache(self._decoder, self._head, rows, capacity)
        return self._caches[key]

    def _most_new_tokens(self, options: GenerationOptions, width: int, longest: int) -> int:
        positions = self._decoder.most_tokens
        if options.max_new_tokens is not None:
            count = options.max_new_tokens
        elif options.max_length is None:
            count = max(1, min(_USUAL_NEW_TOKENS, positions - longest if positions else 2**63))
        elif (count := options.max_length - width) < 1:
            raise ValueError(
                f"The prompts have {width} tokens, and max_length is {options.max_length}. Pass "
                "max_new_tokens."
            )
        if positions and longest + count - 1 > positions:  # the last token is not read
            raise ValueError(
                f"A prompt of {longest} tokens and {count} new ones do not fit this model's "
                f"{positions} positions. Shorten it, or lower max_new_tokens."
            )
        return count


def _checked_prompts(
    input_ids: Any, attention_mask: Any, options: GenerationOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and which of them are not padding."""
    tensor = token_ids(input_ids)
    ids, mask = tensor.numpy(), token_mask(attention_mask, tensor)
    if mask is not None:
        is_token = mask.numpy()
    elif options.pad_token_id in [None, *options.endings]:
        is_token = np.ones(ids.shape, bool)
    else:
        is_token = ids != options.pad_token_id
    if len(empty := np.flatnonzero(~is_token.any(1))):
        raise ValueError(f"Row {empty[0]} of input_ids has no token to continue from.")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"input_ids must be integers, not {ids.dtype}.")
    return ids.astype(np.int64), is_token


def _padded_on_left(ids: np.ndarray, is_token: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows with no more padding than they need, and the column in which each begins."""
    lengths = is_token.sum(1)
    width = lengths.max(initial=0)
    packed, firsts = np.zeros((len(ids), width), np.int64), width - lengths
    packed[np.arange(width) >= firsts[:, None]] = ids[is_token]
    return packed, firsts


@contextlib.contextmanager
def _in_inference_mode(model: nn.Layer) -> Iterator[None]:
    training = [layer for layer in model.sublayers(include_self=True) if layer.training]
    try:
        model.eval()
        yield
    finally:
        for layer in training:
            layer.training = True
