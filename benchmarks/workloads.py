"""The models and data that every system trains, and the loop that times them."""

import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from architectures import ARCHITECTURES, LARGER, Architecture, stored_texts

LEARNING_RATE = 0.01
MOMENTUM = 0.9
EPSILON = 1e-6
LABEL_NOISE = 0.4


def dense_layers(widths: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Initial (weight, bias) pairs; a weight is (inputs, outputs)."""
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal((m, n), np.float32) * m**-0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(widths)
    ]


def with_noisy_labels(
    inputs: Sequence[Any], truths: Sequence[np.ndarray], classes: int, passes: int
) -> list[tuple[Any, np.ndarray]]:
    """Each pass over the inputs redraws some labels, so that they cannot be learnt by heart.

    Otherwise a long run would time a finished model, whose gradients are zeros and denormals.
    """
    rng = np.random.default_rng(2)
    return [
        (x, np.where(rng.random(len(y)) < LABEL_NOISE, rng.integers(0, classes, len(y)), y))
        for _ in range(passes)
        for x, y in zip(inputs, truths, strict=True)
    ]


@dataclass(frozen=True)
class Dense:
    """Linear layers, trained with Momentum."""

    widths: tuple[int, ...]
    relu_after: tuple[bool, ...]
    batch_size: int

    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return dense_layers(self.widths)

    def batches(self, prepare: Callable[[np.ndarray], Any] = lambda x: x) -> list[Any]:
        """`prepare` puts a batch's images in a system's own form, before any timing."""
        rng = np.random.default_rng(1)
        images = rng.random((16, self.batch_size, self.widths[0]), np.float32)
        truths = images[..., : self.widths[-1]].argmax(-1)
        return with_noisy_labels([*map(prepare, images)], truths, self.widths[-1], passes=64)


@dataclass(frozen=True)
class BagOfWords:
    """A sparse embedding and a sum pool, then linear layers with tanh before each, and Adagrad."""

    words: int = 100_000
    spread: int = 1
    """Word i is row i * spread of a table that many times as large, which keeps the loss."""
    widths: tuple[int, ...] = (128, 128, 96, 2)
    lengths: tuple[int, int] = (60, 400)
    batch_size: int = 128

    def table(self) -> np.ndarray:
        rng = np.random.default_rng(3)
        rows = rng.standard_normal((self.words, self.widths[0]), np.float32) * np.float32(0.01)
        return rows.repeat(self.spread, axis=0)

    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return dense_layers(self.widths)

    def batches(self, prepare: Callable[[list[np.ndarray]], Any] = lambda x: x) -> list[Any]:
        """Enough of them to use most of the table, so that rare rows do not stay in the cache."""
        rng = np.random.default_rng(1)
        zipf = np.arange(1, self.words + 1) ** -1.2
        tone = rng.standard_normal(self.words)
        tone -= np.average(tone, weights=zipf)
        inputs, truths = [], []
        for _ in range(128):
            ends = rng.integers(*self.lengths, self.batch_size, endpoint=True).cumsum()
            texts = np.split(rng.choice(self.words, ends[-1], p=zipf / zipf.sum()), ends[:-1])
            inputs.append(prepare([text * self.spread for text in texts]))
            truths.append(np.array([tone[text].sum() > 0 for text in texts], np.int64))
        return with_noisy_labels(inputs, truths, self.widths[-1], passes=32)


@dataclass(frozen=True)
class Convolutional:
    """Padded 3 x 3 convolutions, each with a ReLU and a max pool, then two linear layers."""

    channels: tuple[int, ...] = (1, 32, 64)
    widths: tuple[int, ...] = (64 * 7 * 7, 128, 10)
    batch_size: int = 128

    def filters(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """A weight is (outputs, inputs, 3, 3). The first linear layer's inputs go by channel."""
        rng = np.random.default_rng(3)
        return [
            (rng.standard_normal((n, m, 3, 3), np.float32) * (9 * m) ** -0.5, np.zeros(n, "f4"))
            for m, n in itertools.pairwise(self.channels)
        ]

    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return dense_layers(self.widths)

    def batches(self, prepare: Callable[[np.ndarray], Any] = lambda x: x) -> list[Any]:
        flat = Dense((784, 10), (False,), self.batch_size)
        return flat.batches(lambda images: prepare(images.reshape(-1, 1, 28, 28)))


@dataclass(frozen=True)
class Transformer:
    """Pre-norm blocks with causal attention and GELU, trained with AdamW to predict characters."""

    blocks: int = 4
    width: int = 128
    heads: int = 4
    context: int = 64
    characters: int = 65
    batch_size: int = 32
    learning_rate: float = 1e-3
    weight_decay: float = 0.01

    def tables(self) -> list[np.ndarray]:
        """For characters, and for positions."""
        rng, rows = np.random.default_rng(3), (self.characters, self.context)
        return [rng.standard_normal((n, self.width), np.float32) * np.float32(0.1) for n in rows]

    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Four a block: queries, keys and values; attention's output; up; down. Then the head."""
        rng, w = np.random.default_rng(0), self.width
        shapes = [(w, 3 * w), (w, w), (w, 4 * w), (4 * w, w)] * self.blocks + [(w, self.characters)]
        return [
            (rng.standard_normal(shape, np.float32) * np.float32(0.02), np.zeros(shape[1], "f4"))
            for shape in shapes
        ]

    def batches(self, prepare: Callable[[np.ndarray], Any] = lambda x: x) -> list[Any]:
        """Each character is a few places on from the last, so the loss falls but never to zero."""
        rng = np.random.default_rng(1)
        texts = rng.integers(1, 9, (256, self.batch_size, self.context + 1)).cumsum(2)
        return [(prepare(x[:, :-1].copy()), x[:, 1:].copy()) for x in texts % self.characters]


SMALL: dict[str, Dense | BagOfWords | Convolutional | Transformer] = {
    "mlp": Dense((784, 128, 128, 10), (True, False, False), 64),
    "wide": Dense((784, 1024, 1024, 10), (True, True, False), 1024),
    "bow": BagOfWords(),
    "cnn": Convolutional(),
    "gpt": Transformer(),
}
WORKLOADS: dict[str, Dense | BagOfWords | Convolutional | Transformer | Architecture] = (
    SMALL | ARCHITECTURES | LARGER
)


def workload_named(name: str) -> Any:
    """Or the one in a file of varying_text.py's."""
    return stored_texts(name) if name.endswith(".npz") else WORKLOADS[name]


def serve(
    step: Callable[..., float],
    batches: list[Any],
    rank: int = 0,
    share: Callable[[int], int] = lambda count: count,
    whole_loss: Callable[[float], float] = lambda loss: loss,
    untrained_loss: float | None = None,
) -> None:
    """Run as many steps as each line of input asks for, and answer with their time and loss.

    Rank 0 reads the count and `share` hands it to the other ranks. Zero ends the service.
    Where systems cannot train alike, they give an `untrained_loss` to be compared by.
    """
    stream = itertools.cycle(batches)
    while count := share(int(sys.stdin.readline() or 0) if rank == 0 else 0):
        start = time.perf_counter()
        for batch in itertools.islice(stream, count):
            loss = step(*batch)
        seconds = (time.perf_counter() - start) / count
        if not math.isfinite(loss := whole_loss(loss)):
            sys.exit(f"The loss has become {loss}.")
        if rank == 0:
            print(json.dumps({"seconds": seconds, "loss": untrained_loss or loss}), flush=True)
