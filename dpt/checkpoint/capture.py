"""A run's state at one moment, with all else that rank 0 needs in order to save it."""

import collections
import itertools
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collectives.cores import usable_cores
from dpt.checkpoint.fingerprints import Fingerprint, fingerprint
from dpt.checkpoint.parts import Outline, Parts
from dpt.checkpoint.structure import Encoder, decode
from dpt.checkpoint.writing import Elements
from dpt.optimizer.matching import checksum
from dpt.tensor.device import ALIGNMENT
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.tensor import Tensor

_MOST_THREADS = 4
_LEAST_THREADED_BYTES = 2**18


@dataclass
class Capture:
    """Taking one reads no weights and no moments, so it holds only until they next change."""

    state: dict[str, Any]
    outline: Outline
    is_before_loop: bool
    _unweighed: Fingerprint
    weights: dict[Tensor, Tensor]
    """For each parameter, what has its elements."""
    _entries: dict[str, list[Tensor]]
    steps: int | None = None
    """How many the run has taken, if they are counted."""
    is_as_restored: bool = False
    """Whether its loop shows no sign of a step on a batch since the last restore."""

    @classmethod
    def of(cls, parts: Parts, state: dict[str, Any], is_before_loop: bool) -> "Capture":
        now = fingerprint(parts, state["parts"].__getitem__, weighs=False)
        weights = {x: x for x in parts.names().of}
        return cls(state, parts.outline(), is_before_loop, now, weights, parts.weighed_entries())

    def copied(
        self,
        room: float,
        stays: Callable[[Tensor], bool] = lambda _: False,
        allocate: Callable[[int], Any] = bytearray,
    ) -> "Capture | None":
        """A snapshot, unless it needs over `room` bytes. A tensor that `stays` is not copied."""
        encoder, weights = Encoder(), {k: x for k, x in self.weights.items() if _has_value(x)}
        structure = [encoder.encode(self.state), encoder.encode(list(weights.values()))]
        items = encoder.items
        staying = {name: x for name, x in items.items() if isinstance(x, Tensor) and stays(x)}
        sources = {name: _source(x) for name, x in items.items() if name not in staying}
        distinct = {source: encoder.arrays[name] for name, source in sources.items()}
        if sum(x.nbytes for x in distinct.values()) > room:
            return None
        copies = dict(zip(distinct, _copies(distinct.values(), allocate), strict=True))

        def tensor(name: str) -> Tensor:
            if name not in staying:
                return Tensor(copies[sources[name]])
            data = staying[name]._data  # the tensor itself might be given other elements
            return Tensor(staying[name]._storage() if isinstance(data, Scoped) else data)

        state, values = decode(structure, lambda name: copies[sources[name]], tensor)
        copied = self.weights | dict(zip(weights, values, strict=True))
        return replace(self, state=state, weights=copied)

    def weigh(self) -> Fingerprint:
        """Fill in the state's checksums, and return the fingerprint, which has the same ones."""
        checksums = {parameter: checksum(x) for parameter, x in self.weights.items()}
        for name, parameters in self._entries.items():
            for entry, x in zip(self.state["parts"][name]["parameters"], parameters, strict=True):
                if entry["checksum"] is not None:
                    entry["checksum"] = checksums[x]
        return replace(self._unweighed, weights=checksums)


def _has_value(tensor: Tensor) -> bool:
    data = tensor._data
    return not isinstance(data, Scoped) or global_scope().find_var(data.name) is not None


def _source(item: object) -> int:
    """Equal for tensors that have one storage, as a program's variable and its state do."""
    if not isinstance(item, Tensor):
        return id(item)
    return id(item._storage() if isinstance(item._data, Scoped) else item._data)


def _copies(arrays: Collection[Elements], allocate: Callable[[int], Any]) -> list[np.ndarray]:
    """Training stands still meanwhile, so its cores are free. Reading may be a collective."""
    padded = (x.nbytes + -x.nbytes % ALIGNMENT for x in arrays)
    *offsets, nbytes = itertools.accumulate(padded, initial=0)
    block, threads = allocate(nbytes), min(_MOST_THREADS, usable_cores())
    copies, running = [], collections.deque[Future[None]]()
    with ThreadPoolExecutor(threads) as pool:
        for elements, offset in zip(arrays, offsets, strict=True):
            copies.append(copy := np.ndarray(elements.shape, elements.dtype, block, offset))
            if elements.nbytes < _LEAST_THREADED_BYTES:
                np.copyto(copy, elements.read())
            else:
                running.append(pool.submit(np.copyto, copy, elements.read()))
            if len(running) > 4 * threads:  # what was read may be a passing copy
                running.popleft().result()
    for future in running:
        future.result()
    return copies
