"""A ragged batch as users give it: a list of arrays, one for each sample."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from dpt.ir.dims import Symbol
from dpt.tensor.foreign import as_array, is_array

_SIZE, _NDIM = operator.attrgetter("size"), operator.attrgetter("ndim")


class Ragged:
    """All samples' tokens joined, and how many belong to each."""

    def __init__(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self.tokens, self.lengths = tokens, lengths
        self.dtype = tokens.dtype
        self.shape = (len(lengths), *tokens.shape[1:])
        """The number of samples, then the shape of one token. Lengths have no part in it."""

    @classmethod
    def of(cls, samples: Iterable[Any]) -> "Ragged":
        arrays = list(samples)
        if not _are_plain(arrays):
            arrays = list(map(as_array, arrays))
        # An empty sample, as np.array([]) makes it, says nothing about a token's shape or type.
        filled = list(filter(_SIZE, arrays))
        filled = filled or [array for array in arrays if not _is_untyped(array)][:1]
        filled = filled or [np.empty(0, np.int64)]
        try:
            return cls(np.concatenate(filled), np.fromiter(map(len, arrays), np.int64, len(arrays)))
        except (TypeError, ValueError):
            shapes = sorted(
                {array.shape[1:] if array.ndim else "a number" for array in filled}, key=str
            )
            raise ValueError(
                "A list of arrays is a ragged batch, whose samples may differ only in length, but "
                f"their tokens have shapes {shapes}. Put separate inputs in a tuple, not a list."
            ) from None


def _is_untyped(empty: np.ndarray) -> bool:
    return empty.ndim == 1 and empty.dtype == np.float64


def is_ragged(item: Any) -> bool:
    if type(item) is not list or not item:
        return False
    return (_are_plain(item) or all(map(is_array, item))) and all(map(_NDIM, item))


def _are_plain(samples: list[Any]) -> bool:
    """A step asks at every call, so the usual case enters no Python for each sample."""
    return {np.ndarray}.issuperset(map(type, samples))


def token_count(feed_name: str) -> Symbol:
    return Symbol(f"{feed_name}.tokens")
