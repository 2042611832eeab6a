"""Decides which samples make up each whole batch."""

import itertools
import operator
from collections.abc import Collection, Iterator, Sized

from dpt.ops.random import shuffled_order


class BatchSampler:
    """Yields lists of indices: a data set's, or those of `sampler` in its order.

    With `shuffle` the order is new each epoch and the same on every worker; `dpt.seed` decides it.
    """

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Collection[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        source = sampler if dataset is None else dataset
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


def refuse_iterator(name: str, sampler: object) -> None:
    if isinstance(sampler, Iterator):
        raise TypeError(
            f"{name} is an iterator, so it would be empty after one epoch. Pass a list, or an "
            "object whose __iter__ starts afresh."
        )
