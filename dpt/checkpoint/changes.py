"""Notes which parts of a run's state the script changes on this worker, outside steps.

A script may keep a count or an average of weights on rank 0 alone. Then no other rank can save in
its place, which shows in that rank 0 has changed a part and the other has not.
"""

import itertools
import time
import zlib
from collections import deque
from collections.abc import Mapping
from numbers import Number

import numpy as np

from dpt.checkpoint.parts import Parts
from dpt.io.loader import DataLoader
from dpt.nn.layer import Layer
from dpt.optimizer.optimizer import Optimizer
from dpt.static.program import Program
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor

_SHARE_OF_TIME = 0.001
_BITS = 63
_MOST_ITEMS, _DEPTH = 16, 3


class Changes:
    def __init__(self, parts: Parts) -> None:
        self.bits = 0
        self._parts, self._next_look = parts, 0.0
        self._first = self._glances()

    def look_if_due(self) -> bool:
        if (start := time.monotonic()) < self._next_look:
            return False
        used = time.thread_time()
        self.look()
        self._next_look = start + (time.thread_time() - used) / _SHARE_OF_TIME
        return True

    def look(self) -> None:
        for name, glance in self._glances().items():
            if name not in self._first or glance != self._first[name]:
                self.bits |= _bit(name)

    def missed(self, others_bits: int) -> str:
        """What another worker has changed and this one has not, if anything."""
        self.look()
        bits = others_bits & ~self.bits
        names = (name for name in self._first if _bit(name) & bits)
        return next(names, "a key of a dict") if bits else ""

    def _glances(self) -> dict[str, object]:
        items: dict[str, object] = {}
        for name, part in self._parts.of(object).items():
            if isinstance(part, Mapping):
                items |= {f"{name}[{key!r}]": value for key, value in part.items()}
            elif not isinstance(part, DataLoader | Program):
                items[name] = part
        return {name: _glance(item, _DEPTH) for name, item in items.items()}


def _bit(name: str) -> int:
    return 1 << zlib.crc32(name.encode()) % _BITS


def _glance(item: object, depth: int) -> object:
    """Something small that is likely to differ once the item has changed."""
    if isinstance(item, Tensor):
        return item._data.version if isinstance(item._data, Storage) else id(item._data)
    if isinstance(item, Number | str | bytes | np.generic | None):
        return item if item == item else None  # a NaN would always seem to have changed
    if isinstance(item, np.ndarray):
        return item.flat[:: max(1, item.size // _MOST_ITEMS)].tobytes()
    if isinstance(item, Layer):
        return [_glance(x, 0) for x in (*item.parameters(), *item.buffers())]
    if isinstance(item, Optimizer):
        return [_glance(x, 0) for x in (item._rate, *item._slots.values())]
    if not depth:
        return None
    if isinstance(item, list | tuple):
        return len(item), [_glance(x, depth - 1) for x in item[-_MOST_ITEMS:]]
    fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", None)
    if isinstance(fields, Mapping):
        values = itertools.islice(fields.values(), _MOST_ITEMS)
        return len(fields), [_glance(x, depth - 1) for x in values]
    return len(item) if isinstance(item, set | deque) else None
