"""Makes batches of a user's data, and tells a batch's inputs from its labels."""

import inspect
import warnings
from collections.abc import Mapping, Sized
from typing import Any, TypeAlias

import numpy as np

from dpt.communication import all_gather_object
from dpt.distributed import get_rank
from dpt.io import DataLoader, IterableDataset
from dpt.nn import Layer
from dpt.tensor.tensor import Tensor

Inputs: TypeAlias = tuple[Any, ...] | dict[str, Any]

_ARRAYS = (np.ndarray, Tensor)
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def loader_of(
    data: Any, batch_size: int, num_workers: int, shuffle: bool = False, drop_last: bool = False
) -> DataLoader:
    if isinstance(data, DataLoader):
        return data
    if isinstance(data, tuple) and all(isinstance(part, _ARRAYS) for part in data):
        raise TypeError("Make a data set of the arrays, with dpt.io.TensorDataset([x, y]).")
    shuffle = shuffle and not isinstance(data, IterableDataset)
    return DataLoader(
        data, batch_size=batch_size, shuffle=shuffle, drop_last=drop_last, num_workers=num_workers
    )


def warn_if_unused(batch_size: int, *loaders: DataLoader | None) -> None:
    sizes = [loader.batch_size for loader in loaders if loader is not None]
    if batch_size not in (1, *sizes) and get_rank() == 0:
        message = f"batch_size={batch_size} has no effect: a DataLoader has its own, {sizes[0]}."
        warnings.warn(message, stacklevel=3)


def length_of(loader: DataLoader) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a stream
        return None


def as_fields(items: Any) -> tuple[Any, ...]:
    """A tuple, since a step would take a list of arrays for one ragged input."""
    if items is None:
        return ()
    return tuple(items) if isinstance(items, list | tuple) else (items,)


def rows_of(batch: Any, loader: DataLoader) -> int:
    """The whole batch's, also if each worker holds only the rows of its own stream."""
    if not loader.local or loader.collate_fn is not None:
        return _rows_here(batch)
    counts: list[int] = []
    all_gather_object(counts, _rows_here(batch))
    return sum(counts)


def _rows_here(batch: Any) -> int:
    """Those of its first field that has rows. A list within a batch is ragged, or text."""
    for field in batch.values() if isinstance(batch, Mapping) else as_fields(batch):
        if isinstance(field, Mapping | tuple):
            return _rows_here(field)
        if isinstance(field, Sized) and getattr(field, "ndim", None) != 0:
            return len(field)
    return 1


class Splitter:
    """A batch's first fields are inputs and the rest are labels. A mapping's go by their names."""

    def __init__(self, network: Layer, input_count: int | None, label_count: int | None) -> None:
        self._network, self._input_count, self._label_count = network, input_count, label_count
        self._seen_count: int | None = None
        parameters = inspect.signature(network.forward).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self._names = {x.name for x in named}
        self._required = [x.name for x in named if x.default is x.empty]
        self._least = max(sum(x.kind in _BY_POSITION and x.default is x.empty for x in named), 1)
        takes_any = any(x.kind is x.VAR_POSITIONAL for x in parameters)
        self._most = None if takes_any else sum(x.kind in _BY_POSITION for x in named)

    def split(self, batch: Any, has_labels: bool) -> tuple[Inputs, tuple[Any, ...]]:
        """Without `has_labels` it may have them or not."""
        if isinstance(batch, Mapping):
            if self._names.isdisjoint(batch) or not set(self._required) <= set(batch):
                raise self._misfit(f"takes {self._required}, but a batch has the keys {[*batch]}")
            inputs = {name: x for name, x in batch.items() if name in self._names}
            return inputs, tuple(x for name, x in batch.items() if name not in inputs)
        fields = as_fields(batch)
        count = self._count(len(fields), has_labels)
        if count > len(fields):
            raise self._misfit(f"takes {count} inputs, but a batch has {len(fields)} fields")
        self._seen_count = count if has_labels else self._seen_count
        return fields[:count], fields[count:]

    def _count(self, fields: int, has_labels: bool) -> int:
        if self._input_count is not None:
            return self._input_count
        most = fields if self._most is None else min(fields, self._most)
        if has_labels:
            labels = 1 if self._label_count is None else self._label_count
            return max(self._least, min(most, fields - labels))
        if self._seen_count is None and most > self._least:
            raise self._misfit(
                f"could take {self._least} to {most} of a batch's fields. Say which are inputs, "
                "with dpt.Model(network, inputs=[InputSpec(...), ...])"
            )
        return self._seen_count or self._least

    def _misfit(self, problem: str) -> ValueError:
        return ValueError(f"{type(self._network).__name__}.forward {problem}.")
