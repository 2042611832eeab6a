"""Workloads on published architectures, with random weights that every system can make alike."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

BATCHES = 8
ADAM_RATE, WEIGHT_DECAY, LARGEST_NORM = 1e-4, 0.01, 1.0

INVERTED_RESIDUALS = [
    # expansion, channels, blocks, stride
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def initial(key: object, shape: tuple[int, ...]) -> np.ndarray:
    """A weight in PyTorch's layout. Its key is its name, or its place among the model's weights."""
    rng = np.random.default_rng(zlib.crc32(str(key).encode()))
    gain = 2 if len(shape) == 4 else 1  # or the image would fade away through the ReLUs
    return rng.standard_normal(shape, np.float32) * np.float32((gain / math.prod(shape[1:])) ** 0.5)


@dataclass(frozen=True)
class ImageClassifier:
    """Trained with Momentum on 224 x 224 images of 1,000 classes."""

    name: str
    multiply_adds: float
    """For one image's forward pass, by direct convolution."""
    batch_size: int = 16
    is_repeatable = False
    """Whether systems train alike. DDP's batch norm sees one worker's rows."""

    def batches(self) -> list[tuple[np.ndarray, ...]]:
        rng, rows = np.random.default_rng(1), self.batch_size
        images = [rng.standard_normal((rows, 3, 224, 224), np.float32) for _ in range(2)]
        return [(images[i % 2], rng.integers(0, 1000, rows)) for i in range(BATCHES)]

    def flops(self) -> float:
        return 6 * self.multiply_adds * self.batch_size


@dataclass(frozen=True)
class Recurrent:
    """An embedding, an LSTM and a linear layer that predict words, with AdamW and clipping."""

    words: int = 2000
    width: int = 256
    layers: int = 2
    length: int = 100
    batch_size: int = 32
    is_repeatable = True

    def batches(self) -> list[tuple[np.ndarray, ...]]:
        return _next_words(self.words, self.batch_size, self.length)

    def flops(self) -> float:
        weights = self.layers * 8 * self.width**2 + self.width * self.words
        return 6 * weights * self.batch_size * self.length


@dataclass(frozen=True)
class LanguageModel:
    """A decoder with a tied head, from a Hugging Face config, with AdamW and clipping."""

    config: dict[str, Any]
    weights: int
    """Those that each token is multiplied by."""
    length: int
    batch_size: int
    is_repeatable = True

    def batches(self) -> list[tuple[np.ndarray, ...]]:
        return _next_words(self.config["vocab_size"], self.batch_size, self.length)

    def flops(self) -> float:
        tokens = self.batch_size * self.length
        return 6 * self.weights * tokens + _attention_flops(self.config, tokens * self.length / 2)


@dataclass(frozen=True)
class TextClassifier:
    """An encoder with dropout, from a Hugging Face config, with AdamW and clipping."""

    config: dict[str, Any]
    weights: int
    lengths: tuple[int, int] = (96, 128)
    """Rows are padded to the longest."""
    batch_size: int = 16
    is_repeatable = False

    def batches(self) -> list[tuple[np.ndarray, ...]]:
        rng, rows = np.random.default_rng(1), self.batch_size
        lengths = rng.integers(*self.lengths, (BATCHES, rows, 1), endpoint=True)
        masks = (np.arange(self.lengths[1]) < lengths).astype(np.int64)
        ids = rng.integers(1, self.config["vocab_size"], masks.shape) * masks
        return list(zip(ids, masks, rng.integers(0, 2, (BATCHES, rows)), strict=True))

    def flops(self) -> float:
        """Without the padding."""
        lengths = np.array([mask.sum(1) for _, mask, _ in self.batches()])
        pairs = (lengths**2).sum() / BATCHES
        return 6 * self.weights * lengths.sum() / BATCHES + _attention_flops(self.config, pairs)


@dataclass(frozen=True)
class StoredTexts(TextClassifier):
    """The batches that varying_text.py has stored, each padded to its longest text."""

    file: str = ""

    def batches(self) -> list[tuple[np.ndarray, ...]]:
        stored = np.load(self.file)
        cut = [ids[:, : np.count_nonzero(ids, 1).max()].copy() for ids in stored["ids"]]
        return [(ids, np.sign(ids), y) for ids, y in zip(cut, stored["labels"], strict=True)]


def _next_words(words: int, rows: int, length: int) -> list[tuple[np.ndarray, ...]]:
    texts = np.random.default_rng(1).integers(0, words, (BATCHES, rows, length + 1))
    return [(x[:, :-1].copy(), x[:, 1:].copy()) for x in texts]


def _attention_flops(config: dict[str, Any], pairs: float) -> float:
    return 12 * config["num_hidden_layers"] * config["hidden_size"] * pairs


def _shapes(blocks: int, width: int, heads: int, words: int) -> dict[str, int]:
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"
    return dict(zip(names, (blocks, width, heads, words), strict=True))


_SMOLLM2 = _shapes(4, 576, 9, 49152) | {
    "model_type": "llama",
    "intermediate_size": 1536,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
_MINILM = _shapes(6, 384, 12, 30522) | {"model_type": "bert", "intermediate_size": 1536}
_MINILM_WEIGHTS = 6 * 384 * (4 * 384 + 2 * 1536)
_GPT2 = _shapes(12, 768, 12, 50257) | {"model_type": "gpt2"}
_GPT2 |= dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.0)

Architecture = ImageClassifier | Recurrent | LanguageModel | TextClassifier
ARCHITECTURES: dict[str, Architecture] = {
    "mobilenet": ImageClassifier("mobilenet", 300.8e6),
    "resnet18": ImageClassifier("resnet18", 1814e6),
    "lstm": Recurrent(),
    "smollm2": LanguageModel(_SMOLLM2, 576 * (4 * (2 * 576 + 2 * 192 + 3 * 1536) + 49152), 512, 2),
    "minilm": TextClassifier(_MINILM, _MINILM_WEIGHTS),
}
LARGER: dict[str, Architecture] = {
    "resnet50": ImageClassifier("resnet50", 4089e6),
    "gpt2": LanguageModel(_GPT2, 768 * (12 * 12 * 768 + 50257), 512, 2),
}
"""Those that run only when they are named."""
LARGER["resnet50-256"] = replace(LARGER["resnet50"], batch_size=256)
LARGER["gpt2-16x1024"] = replace(LARGER["gpt2"], batch_size=16, length=1024)


def stored_texts(file: str) -> StoredTexts:
    return StoredTexts(_MINILM, _MINILM_WEIGHTS, file=file)
