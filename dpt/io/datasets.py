"""Data sets: samples that can be read by number."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ops.random import shuffled_order
from dpt.tensor.tensor import TensorLike


class Dataset:
    """A sample is an array or a number, or a tuple or dict of them."""

    def __getitem__(self, idx: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a __getitem__ method.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} needs a __len__ method.")

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class TensorDataset(Dataset):
    """Sample i is row i of each of the arrays."""

    def __init__(self, tensors: Sequence[TensorLike]) -> None:
        if not isinstance(tensors, list | tuple):
            raise TypeError("TensorDataset takes a list, as in TensorDataset([images, labels]).")
        self.tensors = [np.asarray(tensor) for tensor in tensors]
        if len({array.shape[:1] for array in self.tensors}) != 1 or not self.tensors[0].ndim:
            shapes = [list(array.shape) for array in self.tensors]
            raise ValueError(f"TensorDataset needs equal numbers of rows, but got shapes {shapes}.")

    def __getitem__(self, idx: Any) -> tuple[Any, ...]:
        return tuple(array[idx] for array in self.tensors)

    __getitem__.takes_batches = True  # type: ignore[attr-defined]  # an override loses this mark

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset):
    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, idx: int) -> Any:
        return self.dataset[self.indices[idx]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(dataset: Dataset, lengths: Sequence[int]) -> list[Subset]:
    """Parts of those sizes, the same on every worker. `dpt.seed` decides them."""
    if sum(lengths) != len(dataset) or min(lengths) < 0:
        raise ValueError(f"Lengths {list(lengths)} must add up to the {len(dataset)} samples.")
    parts = np.split(shuffled_order(len(dataset)), np.cumsum(lengths)[:-1])
    return [Subset(dataset, part.tolist()) for part in parts]
