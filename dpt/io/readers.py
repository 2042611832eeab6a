"""Readers: functions that return an iterator of samples, and the feeds made from their batches."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dpt.runtime.records import fields_of, is_record
from dpt.static.program import Program, default_main_program
from dpt.tensor.tensor import Tensor


def batch(
    reader: Callable[[], Iterable[Any]] | Iterable[Any], batch_size: int, drop_last: bool = False
) -> Callable[[], Iterator[list[Any]]]:
    """A reader of lists of samples, from a reader or a data set."""
    if operator.index(batch_size) < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")

    def batches() -> Iterator[list[Any]]:
        samples = iter(reader() if callable(reader) else reader)
        while group := list(itertools.islice(samples, batch_size)):
            if len(group) == batch_size or not drop_last:
                yield group

    return batches


class DataFeeder:
    """Makes the feed of `Executor.run` from samples that have a field for each of `feed_list`."""

    def __init__(
        self,
        feed_list: Sequence[Tensor | str],
        *,
        program: Program | None = None,
    ) -> None:
        block = (program or default_main_program()).block(0)
        self._inputs = [block.var(x) if isinstance(x, str) else x for x in feed_list]

    def feed(self, iterable: Iterable[Any]) -> dict[str, np.ndarray | list[np.ndarray]]:
        """The feed for one batch: a dict with the samples' fields under the inputs' names."""
        samples = [self._in_order(x) if is_record(x) else x for x in iterable]
        for sample in samples:
            if len(sample) != len(self._inputs):
                names = [x.name for x in self._inputs]
                raise ValueError(f"A sample has {len(sample)} fields, but the inputs are {names}.")
        feed: dict[str, np.ndarray | list[np.ndarray]] = {}
        for position, x in enumerate(self._inputs):
            fields = [sample[position] for sample in samples]
            is_ragged = x._lengths is not None
            feed[x.name] = [_tokens(x, f) for f in fields] if is_ragged else _column(x, fields)
        return feed

    def _in_order(self, record: object) -> list[Any]:
        """A record's fields go by name."""
        fields = fields_of(record)
        if missing := [x.name for x in self._inputs if x.name not in fields]:
            raise ValueError(f"A sample has the fields {list(fields)}, but not {missing[0]!r}.")
        return [fields[x.name] for x in self._inputs]


def _tokens(variable: Tensor, field: Any) -> np.ndarray:
    """Each token takes the declared shape, so bare ids fit an input of shape [-1, 1]."""
    array, token = np.asarray(field), variable.shape[1:]
    if not array.ndim or (len(array) and math.prod(array.shape[1:]) != math.prod(token)):
        raise ValueError(
            f"The input {variable.name!r} takes a sequence of tokens of shape {token}, but a "
            f"sample has shape {list(array.shape)}. Check the order of feed_list."
        )
    return _converted(array.reshape(len(array), *token), variable)


def _column(variable: Tensor, fields: list[Any]) -> np.ndarray:
    """Each field takes the shape of one row, so a bare label fits an input of shape [-1, 1]."""
    arrays, row = [np.asarray(field) for field in fields], variable.shape[1:]
    shapes = {array.shape for array in arrays}
    is_fixed = -1 not in row
    if len(shapes) > 1 or (is_fixed and any(math.prod(s) != math.prod(row) for s in shapes)):
        raise ValueError(
            f"The input {variable.name!r} has rows of shape {row}, but the samples have "
            f"{sorted(map(list, shapes))}. Check the order of feed_list."
        )
    column = np.array(arrays)
    if is_fixed:
        column = column.reshape(len(arrays), *row)
    return _converted(column, variable)


def _converted(column: np.ndarray, variable: Tensor) -> np.ndarray:
    """What would be mangled is left for the executor to refuse."""
    if column.dtype.kind not in "biuf":
        return column
    with np.errstate(invalid="ignore"):
        converted = column.astype(variable.dtype)
    return converted if variable.dtype.kind == "f" or (converted == column).all() else column
