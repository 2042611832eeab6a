"""Gives each sample arrays of its own, since a data set may fill one buffer again and again."""

import array
import copy
import threading
from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from dpt.runtime.nesting import is_sequence, sequence_like
from dpt.runtime.records import is_record, is_sealed, parts_of, rebuilt
from dpt.tensor.foreign import is_array
from dpt.tensor.tensor import Tensor

_IMMUTABLE = frozenset(
    {int, float, bool, str, bytes, type(None), *np.sctypeDict.values()} - {np.void}
)
_FLAT = (Tensor, bytearray, array.array, deque, set)


def copied(item: Any, to_write: bool = False, _within: tuple[int, ...] = ()) -> Any:
    """Unless it is `to_write`, a read-only memory map stays on its disk."""
    kind = type(item)
    if kind is np.ndarray:
        return item.copy()
    if kind is tuple:  # it is in a cycle only by way of something else
        return tuple([x if type(x) in _IMMUTABLE else copied(x, to_write, _within) for x in item])
    if kind in _IMMUTABLE or id(item) in _within:
        return item
    within = (*_within, id(item))
    if kind is dict:
        return {key: copied(x, to_write, within) for key, x in item.items()}
    if is_sequence(item):
        if _IMMUTABLE.issuperset(map(type, item)):  # such as a text's ids
            return copy.copy(item)
        return sequence_like(item, [copied(x, to_write, within) for x in item])
    if _is_rebuildable(item):
        return rebuilt(item, {k: copied(x, to_write, within) for k, x in parts_of(item).items()})
    if isinstance(item, np.ndarray | np.void):
        return item if _is_on_disk(item) and not to_write else item.copy()
    if isinstance(item, _FLAT):
        return copy.copy(item)
    if is_array(item):
        return _copy_of_foreign(item)
    if (arrays := _array_attributes(item)) and (twin := copy.copy(item)) is not item:
        vars(twin).update(copied(arrays, to_write))
        return twin
    return item


def _copy_of_foreign(item: Any) -> Any:
    if hasattr(type(item), "clone"):  # a deep copy of PyTorch's row would take its whole matrix
        return item.clone()
    try:
        return copy.deepcopy(item)
    except TypeError:  # it stands for something in an open file, as h5py's do
        return item


def _is_rebuildable(item: object) -> bool:
    return is_record(item) and (
        isinstance(item, MappingProxyType | ChainMap) or not is_sealed(item)
    )


def _is_on_disk(item: object) -> bool:
    return isinstance(item, np.memmap) and not item.flags.writeable


def _array_attributes(item: object) -> dict[str, np.ndarray]:
    attributes = {} if callable(item) else getattr(item, "__dict__", {})
    return {name: x for name, x in attributes.items() if isinstance(x, np.ndarray)}


def _contents(item: Any, _within: tuple[int, ...] = ()) -> Any:
    """Something that compares equal for as long as nothing is written to the item."""
    if type(item) is np.ndarray:
        return item.tobytes()
    if type(item) in _IMMUTABLE or _is_on_disk(item) or id(item) in _within:
        return id(item)
    if isinstance(item, Tensor | bytearray | array.array) or is_array(item):
        return np.asarray(item).tobytes()
    if not is_sequence(item):
        within, item = (
            id(item),
            parts_of(item) if _is_rebuildable(item) else _array_attributes(item),
        )
        return [_contents(part, (*_within, within)) for part in item.values()]
    return [_contents(part, (*_within, id(item))) for part in item]


class RefillGuard:
    """Lets threads call the user's code at once, until that is seen to refill what it returned.

    The first call must be made alone. What it got from the user's code is kept, to see it change.
    """

    def __init__(self) -> None:
        self._first: tuple[Any, Any] | None = None
        self._refills, self._running = False, 0
        self._turn = threading.Condition()

    def map(self, work: Callable[[int], tuple[Any, Any]], numbers: Sequence[int]) -> list[Any]:
        """`work` returns its result, and the originals that it is a copy of."""
        with self._turn:
            if self._refills:
                self._turn.wait_for(lambda: not self._running)
                return [work(number)[0] for number in numbers]
            self._running += 1
        results = []
        try:
            for number in numbers:
                result, originals = work(number)
                self._first = first = self._first or (originals, _contents(originals))
                if self._refills or _contents(first[0]) != first[1]:
                    self._refills = True
                    break
                results.append(result)
        finally:
            with self._turn:
                self._running -= 1
                self._turn.notify_all()
        rest = numbers[len(results) :]
        return results + self.map(work, rest) if rest else results
