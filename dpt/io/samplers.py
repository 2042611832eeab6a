"""Decides which samples make up each whole batch."""

import itertools
import operator
from collections.abc import Collection, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from dpt.ops.random import shuffled_order, shuffling_generator
from dpt.tensor.foreign import as_array
from dpt.tensor.tensor import TensorLike


class Sampler:
    """The base class of samplers, which yield an epoch's indices for a `BatchSampler` to group.

    A subclass defines `__iter__` and `__len__`, and yields the same on every worker. A random one
    also needs `state_dict` and `set_state_dict`, to resume within an epoch.

    Args:
        data_source: The data set, which is kept as `self.data_source`.
    """

    def __init__(self, data_source: Sized | None = None) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__ method.")

    def _shuffled_length(self) -> int | None:
        """The length whose count of shuffles decides its order, if one does."""
        return None


class SequenceSampler(Sampler):
    """Yields a data set's indices in order.

    Args:
        data_source: Anything with a length.
    """

    data_source: Sized
    """The data set."""

    def __init__(self, data_source: Sized) -> None:
        super().__init__(data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler):
    """Yields a data set's indices in an order that is new each epoch, and that `dpt.seed` decides.

    Args:
        data_source: Anything with a length.
        replacement: Whether an index may come more than once.
        num_samples: With `replacement`, how many make an epoch; by default, the data set's length.

    Example:
        >>> sorted(dpt.io.RandomSampler(range(4)))
        [0, 1, 2, 3]
    """

    data_source: Sized
    """The data set."""

    def __init__(
        self, data_source: Sized, replacement: bool = False, num_samples: int | None = None
    ) -> None:
        super().__init__(data_source)
        self.replacement, self._num_samples = _flag(replacement), num_samples
        if num_samples is not None and not replacement:
            raise ValueError(
                "num_samples needs replacement=True; without it each index comes once."
            )
        if not len(data_source):
            raise ValueError("RandomSampler has nothing to draw from: the data set is empty.")
        _count(self.num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices make an epoch."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        length = len(self.data_source)
        if self.replacement:
            return iter(shuffling_generator(length).integers(length, size=len(self)).data)
        return iter(shuffled_order(length).data)

    def __len__(self) -> int:
        return self.num_samples

    def _shuffled_length(self) -> int:
        return len(self.data_source)


class SubsetRandomSampler(Sampler):
    """Yields the given indices in an order that is new each epoch, and that `dpt.seed` decides.

    Args:
        indices: One or more indices of a data set.
    """

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__()
        self.indices = as_array(indices)
        if self.indices.ndim != 1 or not self.indices.size or self.indices.dtype.kind not in "iu":
            raise ValueError("SubsetRandomSampler takes a list of one or more integers.")

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices[shuffled_order(len(self))].tolist())

    def __len__(self) -> int:
        return len(self.indices)

    def _shuffled_length(self) -> int:
        return len(self)


class WeightedRandomSampler(Sampler):
    """Draws each index in proportion to its weight, anew each epoch, as `dpt.seed` decides.

    Args:
        weights: `[samples]`, a weight of at least 0 for each sample, not for each class.
        num_samples: How many indices make an epoch.
        replacement: Whether an index may come more than once.

    Example:
        >>> labels = np.array([0, 0, 0, 1])
        >>> balanced = dpt.io.WeightedRandomSampler(1 / np.bincount(labels)[labels], 1000)
        >>> print(labels[list(balanced)].mean().round(1))
        0.5
    """

    def __init__(self, weights: TensorLike, num_samples: int, replacement: bool = True) -> None:
        super().__init__()
        self.weights, self.num_samples = as_array(weights), _count(num_samples)
        self.replacement = _flag(replacement)
        self._shares()

    def __iter__(self) -> Iterator[int]:
        shares = self._shares()
        rng = shuffling_generator(len(shares))
        if self.replacement:
            return iter(rng.choice(len(shares), len(self), p=shares).data)
        # The first to finish a race of exponential times are a draw without replacement.
        entrants = np.flatnonzero(shares)
        log_times = -rng.gumbel(size=len(entrants)) - np.log(shares[entrants])
        return iter(entrants[np.argsort(log_times)[: len(self)]].data)

    def __len__(self) -> int:
        return self.num_samples

    def _shuffled_length(self) -> int:
        return len(self.weights)

    def _shares(self) -> np.ndarray:
        """Taken at each epoch, since a script may change the weights."""
        weights = as_array(self.weights).astype(np.float64)
        if weights.ndim != 1:
            raise ValueError(f"weights must have shape [samples], not {list(weights.shape)}.")
        if (bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
            raise ValueError(
                f"Weights must be finite and at least 0, but weight {bad[0]} is {weights[bad[0]]}."
            )
        needed = 1 if self.replacement else self.num_samples
        if (count := np.count_nonzero(weights)) < needed:
            raise ValueError(
                f"{count} weights are above 0, but {self.num_samples} samples with "
                f"replacement={self.replacement} need at least {needed}."
            )
        weights /= weights.max()  # or their sum could overflow
        return weights / weights.sum()


class BatchSampler:
    """Yields the indices of each whole batch, as lists.

    Args:
        dataset: The data set whose indices to use, unless `sampler` is given.
        sampler: Yields single indices, in the order in which to use them.
        shuffle: Whether the data set's order is new each epoch. `dpt.seed` decides it, and it is
            the same on every worker.
        batch_size: The number of indices in a batch.
        drop_last: Whether to leave out a last batch that is smaller.

    Example:
        >>> list(dpt.io.BatchSampler(range(5), batch_size=2))
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Sampler | Collection[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        source: Any = sampler if dataset is None else dataset
        if source is None or (dataset is not None and sampler is not None):
            raise ValueError("BatchSampler takes either a dataset or a sampler.")
        if shuffle and sampler is not None:
            raise ValueError("A sampler decides the order itself, so leave shuffle out.")
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        refuse_iterator("sampler", sampler)
        self._source, self.sampler = source, sampler
        self.shuffle, self.batch_size, self.drop_last = shuffle, batch_size, drop_last

    def __len__(self) -> int:
        whole, rest = divmod(len(self._source), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order()
        while indices := list(itertools.islice(order, self.batch_size)):
            if len(indices) == self.batch_size or not self.drop_last:
                yield indices

    def _order(self) -> Iterator[int]:
        if self.sampler is not None:
            return iter(self.sampler)
        length = len(self._source)
        # Not tolist(): a memory map may have more rows than there is room for as Python's ints.
        return iter(shuffled_order(length).data if self.shuffle else range(length))


def _count(num_samples: int) -> int:
    if operator.index(num_samples) < 1:
        raise ValueError(f"num_samples must be at least 1, not {num_samples}.")
    return operator.index(num_samples)


def _flag(replacement: bool) -> bool:
    if not isinstance(replacement, bool | np.bool_):
        raise TypeError(f"replacement must be True or False, not {replacement!r}.")
    return bool(replacement)


def refuse_iterator(name: str, sampler: object) -> None:
    if isinstance(sampler, Iterator):
        raise TypeError(
            f"{name} is an iterator, so it would be empty after one epoch. Pass a list, or an "
            "object whose __iter__ starts afresh."
        )
