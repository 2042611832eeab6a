"""Data sets: samples that can be read by number, or only in order."""

import bisect
import itertools
import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ops.random import shuffled_order
from dpt.tensor.foreign import as_array, columns_of, is_array, is_pandas
from dpt.tensor.tensor import TensorLike


class Dataset:
    """The base class of data sets that are read by index. Define `__getitem__` and `__len__`.

    A sample is an array or a number, or a tuple, a mapping or a dataclass of them.

    Example:
        >>> class Squares(dpt.io.Dataset):
        ...     def __len__(self):
        ...         return 3
        ...
        ...     def __getitem__(self, index):
        ...         return index, index**2
        >>> list(Squares())
        [(0, 0), (1, 1), (2, 4)]
    """

    def __getitem__(self, idx: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a __getitem__ method.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} needs a __len__ method.")

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class IterableDataset:
    """A stream of samples. Each `__iter__` is an epoch, and yields the same on every rank.

    With `state_dict` and `set_state_dict`, a resumed run need not read it from its start.
    """

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__ method.")


class TensorDataset(Dataset):
    """A data set whose sample i is row i of each of a list of arrays.

    They may be tensors, memory maps, pandas frames or series too.

    Example:
        >>> len(dpt.io.TensorDataset([np.ones((10, 4)), np.arange(10)]))
        10
    """

    def __init__(self, tensors: Sequence[TensorLike]) -> None:
        if not isinstance(tensors, list | tuple):
            raise TypeError("TensorDataset takes a list, as in TensorDataset([images, labels]).")
        self.tensors = [as_array(tensor) for tensor in tensors]
        if len({array.shape[:1] for array in self.tensors}) != 1 or not self.tensors[0].ndim:
            shapes = [list(array.shape) for array in self.tensors]
            raise ValueError(f"TensorDataset needs equal numbers of rows, but got shapes {shapes}.")

    def __getitem__(self, idx: Any) -> tuple[Any, ...]:
        return tuple(array[idx] for array in self.tensors)

    __getitem__.takes_batches = True  # type: ignore[attr-defined]  # an override loses this mark

    def __len__(self) -> int:
        return len(self.tensors[0])


class _Table(Dataset):
    """A sample is a frame's row, as a dict by column."""

    def __init__(self, frame: Any) -> None:
        self._columns, self._length = columns_of(frame), len(frame)

    def __getitem__(self, idx: Any) -> dict[Any, Any]:
        return {
            name: column[idx].tolist() if column.dtype == object and np.ndim(idx) else column[idx]
            for name, column in self._columns.items()
        }

    __getitem__.takes_batches = True  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return self._length


def is_mapped(dataset: object) -> bool:
    """Whether it is a TensorDataset whose rows may have to come from disk."""
    return isinstance(dataset, TensorDataset) and any(map(_is_in_a_file, dataset.tensors))


def _is_in_a_file(memory: object) -> bool:
    if isinstance(memory, np.ndarray):
        return _is_in_a_file(memory.base)
    return isinstance(memory.obj if isinstance(memory, memoryview) else memory, mmap.mmap)


def by_position(dataset: Any) -> Any:
    """The data set itself, unless it is from pandas, whose brackets take labels."""
    if not is_pandas(dataset):
        return dataset
    return as_array(dataset) if dataset.ndim == 1 else _Table(dataset)


class Subset(Dataset):
    """The samples of `dataset` at `indices`, in that order."""

    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        self.dataset, self.indices = by_position(dataset), by_position(indices)

    def __getitem__(self, idx: int) -> Any:
        return self.dataset[self.indices[idx]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset):
    """The samples of each of a list of data sets, in turn."""

    def __init__(self, datasets: Iterable[Dataset]) -> None:
        is_one = isinstance(datasets, Dataset | IterableDataset) or is_array(datasets)
        self.datasets = [] if is_one else list(map(by_position, datasets))
        needs = ("__getitem__", "__len__")
        if not self.datasets or not all(hasattr(d, name) for d in self.datasets for name in needs):
            raise TypeError(
                "ConcatDataset takes a list of data sets that have __getitem__ and __len__, as in "
                "ConcatDataset([first, second])."
            )
        self._starts = list(itertools.accumulate(map(len, self.datasets), initial=0))

    def __getitem__(self, idx: int) -> Any:
        if not -len(self) <= idx < len(self):
            raise IndexError(f"Index {idx} is outside a data set of {len(self)} samples.")
        position = int(idx) % len(self)
        part = bisect.bisect_right(self._starts, position) - 1
        return self.datasets[part][position - self._starts[part]]

    def __len__(self) -> int:
        return self._starts[-1]


def random_split(dataset: Dataset, lengths: Sequence[float]) -> list[Subset]:
    """A list of random `Subset`s of `dataset`, whose sizes or fractions are `lengths`.

    They are the same on every worker, and `dpt.seed` decides them.

    Example:
        >>> train, test = dpt.io.random_split(range(10), [0.8, 0.2])
        >>> len(train), len(test)
        (8, 2)
    """
    if np.ndim(lengths) != 1:
        raise TypeError(f"lengths must list each part, as in [0.8, 0.2], not be {lengths!r}.")
    ends, total = np.cumsum(lengths), len(dataset)
    are_fractions = ends.dtype.kind == "f"
    fits = math.isclose(sum(lengths), 1) if are_fractions else sum(lengths) == total
    if not fits or min(lengths) < 0:
        raise ValueError(
            f"Lengths {list(lengths)} must add up to the {total} samples, or as fractions to 1."
        )
    ends = np.rint(ends * total).astype(int) if are_fractions else ends
    parts = np.split(shuffled_order(total), ends[:-1])
    dataset = by_position(dataset)
    return [Subset(dataset, part.tolist()) for part in parts]
