"""The Large Movie Review Dataset (aclImdb), or any reviews in its layout.

From Maas, Daly, Pham, Huang, Ng and Potts, "Learning Word Vectors for Sentiment Analysis", ACL
2011. Its authors ask for a citation.
"""

import codecs
import os
import string
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dpt import settings
from dpt.dataset.download import download as fetch
from dpt.dataset.reviews import CLASSES, SPLITS, read_reviews
from dpt.io.datasets import Dataset

__all__ = ["test", "train", "word_dict"]

_ARCHIVE = "aclImdb_v1.tar.gz"
_MIRRORS = (
    "https://ai.stanford.edu/~amaas/data/sentiment/",
    "https://dataset.bj.bcebos.com/imdb%2F",
)
_SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"
_UNKNOWN = "<unk>"
_PUNCTUATION = string.punctuation.encode()


class _Reviews(Dataset):
    def __init__(self, samples: list[tuple[np.ndarray, int]]) -> None:
        self._samples = samples

    def __getitem__(self, idx: int) -> tuple[np.ndarray, int]:
        ids, label = self._samples[idx]
        return ids.astype(np.int64), label

    def __len__(self) -> int:
        return len(self._samples)


def word_dict(
    path: str | os.PathLike[str] | None = None, download: bool = False, cutoff: int = 150
) -> dict[str, int]:
    """Ids for words that occur over `cutoff` times in both splits together, most frequent first.

    The last id is "<unk>", for all other words. `path` is an archive, the aclImdb folder or its
    parent. If it has no reviews, `download` fetches the full set into it, or into dpt's cache if
    there is no `path`.
    """
    source = _find(path, download)
    counts: Counter[str] = Counter()
    for split in SPLITS:
        for kind in CLASSES:
            for review in read_reviews(source, split, kind):
                counts.update(_words(review))
    words = sorted((w for w in counts if counts[w] > cutoff), key=lambda w: (-counts[w], w))
    if not words:
        raise ValueError(f"No word occurs over {cutoff} times in {source}. Lower the cutoff.")
    return {word: index for index, word in enumerate([*words, _UNKNOWN])}


def train(
    word_idx: Mapping[str, int], path: str | os.PathLike[str] | None = None, download: bool = False
) -> Dataset:
    """Each review's int64 word ids and its label: positive ones (0) first, then negative (1).

    See `word_dict` for `path` and `download`.
    """
    return _load("train", word_idx, path, download)


def test(
    word_idx: Mapping[str, int], path: str | os.PathLike[str] | None = None, download: bool = False
) -> Dataset:
    """The test split. See `train`."""
    return _load("test", word_idx, path, download)


test.__test__ = False  # type: ignore[attr-defined]  # not for pytest to collect


def _load(
    split: str, word_idx: Mapping[str, int], path: str | os.PathLike[str] | None, download: bool
) -> Dataset:
    if not isinstance(word_idx, Mapping) or _UNKNOWN not in word_idx:
        raise ValueError(
            f"The first argument must be a dict of word ids that has {_UNKNOWN!r}, as in "
            f"imdb.{split}(imdb.word_dict(path), path)."
        )
    source, unknown = _find(path, download), word_idx[_UNKNOWN]
    return _Reviews(
        [
            (np.array([word_idx.get(word, unknown) for word in _words(review)], np.int32), label)
            for label, kind in enumerate(CLASSES)
            for review in read_reviews(source, split, kind)
        ]
    )


def _words(review: bytes) -> list[str]:
    """Only ASCII is stripped, lowered and split at, which gives the ids that Paddle gives."""
    if review.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        review = review.decode("utf-16", "replace").encode()
    words = review.removeprefix(codecs.BOM_UTF8).translate(None, _PUNCTUATION).lower().split()
    return [word.decode(errors="backslashreplace") for word in words]


def _find(path: str | os.PathLike[str] | None, download: bool) -> Path:
    given = settings.cache_folder() / "imdb" if path is None else Path(path).expanduser()
    if given.is_file():
        return given
    for folder in (given / "aclImdb", given):
        if any((folder / split / kind).is_dir() for split in SPLITS for kind in CLASSES):
            return folder
    if (given / _ARCHIVE).is_file():
        return given / _ARCHIVE
    if download:
        return fetch(_ARCHIVE, _SHA256, _MIRRORS, given)
    problem = f"has no aclImdb, train/pos or {_ARCHIVE}" if given.is_dir() else "does not exist"
    raise FileNotFoundError(
        ("No IMDB reviews come with dpt" if path is None else f"{given} {problem}")
        + ". Pass the path of an aclImdb archive or folder, or download=True."
    )
