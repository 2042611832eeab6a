"""MNIST's handwritten digits, or any data set in its format, such as Fashion-MNIST.

With no arguments you get a bundled sample of real digits: 4,000 to train and 1,000 to test. Its
credit and licence are in mnist_sample/README.md.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from dpt import settings
from dpt.dataset.download import download as fetch
from dpt.dataset.idx import read_idx
from dpt.io.datasets import Dataset

__all__ = ["test", "train"]

_SAMPLE = Path(__file__).with_name("mnist_sample")
_MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
_SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


class _Images(Dataset):
    """Pixels stay bytes until they are read, which takes a quarter of the memory."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        self._pixels, self._labels = pixels[:, np.newaxis], labels.astype(np.int64)

    def __getitem__(self, idx: Any) -> tuple[np.ndarray, Any]:
        return self._pixels[idx] / np.float32(255), self._labels[idx]

    __getitem__.takes_batches = True  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return len(self._labels)


def train(path: str | os.PathLike[str] | None = None, download: bool = False) -> Dataset:
    """MNIST's training digits: float32 images of [1, 28, 28] from 0 to 1, with int64 labels.

    By default this is the sample that comes with dpt. `path` is a folder of IDX files, gzipped or
    not. `download` fetches those that it lacks from the full set, into dpt's cache if there is no
    `path`.

    Example:
        >>> image, label = dpt.dataset.mnist.train()[0]
        >>> image.shape
        (1, 28, 28)
    """
    return _load("train", path, download)


def test(path: str | os.PathLike[str] | None = None, download: bool = False) -> Dataset:
    """The test split. See `train`."""
    return _load("t10k", path, download)


test.__test__ = False  # type: ignore[attr-defined]  # not for pytest to collect


def _load(split: str, path: str | os.PathLike[str] | None, download: bool) -> Dataset:
    default = settings.cache_folder() / "mnist" if download else _SAMPLE
    folder = default if path is None else Path(path).expanduser()
    images = _find(folder, f"{split}-images-idx3-ubyte", download)
    labels = _find(folder, f"{split}-labels-idx1-ubyte", download)
    pixels, classes = read_idx(images, axes=3), read_idx(labels, axes=1)
    if len(pixels) != len(classes):
        raise ValueError(
            f"{images} has {len(pixels)} images, but {labels} has {len(classes)} labels. "
            "Use files from the same data set."
        )
    return _Images(pixels, classes)


def _find(folder: Path, name: str, download: bool) -> Path:
    # Some unpackers restore the name inside the archive, which has a dot before "idx".
    for spelling in (name, f"{name}.gz", *(name.replace("-idx", ".idx") + x for x in ("", ".gz"))):
        if (folder / spelling).is_file():
            return folder / spelling
    if download:
        return fetch(f"{name}.gz", _SHA256[name], _MIRRORS, folder)
    problem = f"has no {name} or {name}.gz" if folder.is_dir() else "is not a folder"
    raise FileNotFoundError(
        f"{folder} {problem}. Pass the folder that holds the IDX files, or download=True."
    )
