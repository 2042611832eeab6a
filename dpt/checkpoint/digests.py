"""Digests of the state that a script changes outside steps, which tell whether two ranks agree.

A script may keep a count or an average of weights on rank 0 alone. Then no other rank can save in
its place. Rank 0 may die at any moment, so every iteration has a digest, and that has to be cheap:
it counts the writes to models, and takes only a sample of whatever is long.
"""

import itertools
import marshal
import operator
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpt.checkpoint.parts import Parts
from dpt.io.loader import DataLoader
from dpt.nn.layer import Layer
from dpt.optimizer.optimizer import Optimizer
from dpt.static.program import Program
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Parameter, Tensor

_PLAIN = frozenset({bool, bytes, float, int, str, type(None)})
_VERSION = operator.attrgetter("version")
_DEPTH, _MOST_KEYS, _MOST_ELEMENTS = 4, 64, 1024
_SAMPLE, _SAMPLE_OF_OBJECTS = 16, 4
_MOST_DIGESTS = 2**14  # news from a host that was cut off is a fraction of a second old
_STEP_RANGE = 2**31
_MARSHAL_VERSION = 2  # later ones depend on which objects are shared


class Digests:
    """Each is a word with the count of steps in its upper half, and a checksum in its lower."""

    def __init__(self, parts: Parts) -> None:
        self._recent: deque[int] = deque(maxlen=_MOST_DIGESTS)
        self._dicts: list[Mapping[Any, Any]] = []
        self._objects: list[tuple[dict[str, Any], dict[str, object]]] = []
        """The attributes of each part of the script's own, and a glance at how each began."""
        self._models: list[Layer | Optimizer] = []
        self._storages: list[Storage] = []
        self._earlier_writes = 0
        self._parts = parts
        for part in parts.of(object).values():
            for owner in getattr(part, "_owners_of_state", [part]):
                self._follow(owner)

    def start(self) -> None:
        """Count writes to tensors from here, where a step has made the ranks' weights alike."""
        tensors = list(self._parts.names().of)
        for model in self._models:
            if isinstance(model, Layer):
                tensors += [*model.parameters(), *model.buffers()]
            else:
                tensors += [model._rate, *model._slots.values()]
        self._storages = list({x._data for x in tensors if isinstance(x._data, Storage)})
        self._earlier_writes = sum(map(_VERSION, self._storages))

    def take(self, steps: int) -> int:
        """The digest of this moment, which is remembered."""
        state: list[object] = [sum(map(_VERSION, self._storages)) - self._earlier_writes]
        for part in self._dicts:
            state.append(_glance_at_values(part, _DEPTH))
        for attributes, first in self._objects:  # one that stays as it began may well be the rank
            now = _glances(attributes)
            state.append([x for name, x in now.items() if x != first.get(name)])
        digest = steps % _STEP_RANGE << 32 | zlib.crc32(marshal.dumps(state, _MARSHAL_VERSION))
        self._recent.append(digest)
        return digest

    def steps_since(self, digest: int, steps: int) -> int | None:
        """How many of `steps` came after another rank's digest. None if this had no such state."""
        if digest not in self._recent:
            return None
        return max(0, steps % _STEP_RANGE - (digest >> 32))

    def _follow(self, part: Any) -> None:
        if isinstance(part, Layer | Optimizer):
            self._models.append(part)
        elif not hasattr(part, "set_state_dict"):
            self._dicts.append(part)
        elif not isinstance(part, DataLoader | Program) and hasattr(part, "__dict__"):
            attributes = vars(part)
            if all(attributes is not known for known, _ in self._objects):
                self._objects.append((attributes, _glances(attributes)))
                for member in attributes.values():
                    if hasattr(type(member), "set_state_dict"):
                        self._follow(member)


def _glances(attributes: dict[str, Any]) -> dict[str, object]:
    return {name: _glance(x, _DEPTH - 1) for name, x in attributes.copy().items()}


def _glance_at_values(mapping: Mapping[Any, Any], depth: int) -> object:
    values = list(itertools.islice(mapping.values(), _MOST_KEYS))  # another thread may add keys
    return len(mapping), [x if type(x) in _PLAIN else _glance(x, depth - 1) for x in values]


def _glance(item: Any, depth: int) -> object:
    """Plain values that are equal on ranks whose items are. It never communicates."""
    if type(item) in _PLAIN:
        return item
    if not depth:
        return None
    if isinstance(item, list | tuple):
        if _PLAIN.issuperset(map(type, last := item[-_SAMPLE:])):
            return len(item), list(last)
        return len(item), [_glance(x, depth - 1) for x in item[-_SAMPLE_OF_OBJECTS:]]
    if isinstance(item, dict):
        return _glance_at_values(item, depth)
    if isinstance(item, Tensor):
        data = item._data
        if not isinstance(data, Storage) or isinstance(item, Parameter):
            return None
        item = None if data.sharded_in or data.shared_in or data.lazy else data.peek()
    if isinstance(item, np.ndarray | np.generic):
        if item.size > _MOST_ELEMENTS:
            item = item.flat[:: item.size // _SAMPLE]
        return None if item.dtype.hasobject else item.tobytes()
    if isinstance(item, deque):
        return _glance(list(itertools.islice(reversed(item), _SAMPLE)), depth)
    if isinstance(item, np.random.Generator):
        return _glance(item.bit_generator.state, depth)
    return len(item) if isinstance(item, set) else None
