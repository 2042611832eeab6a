"""How far a loader has come in its pass through the data, and how it gets back there."""

from __future__ import annotations

import copy
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from dpt.ops import random

if TYPE_CHECKING:
    from dpt.io.loader import DataLoader


@dataclass(eq=False)
class _Pass:
    """What decided a pass's order, and how much of it has been handed out."""

    earlier_shuffles: dict[int, int]
    sampler: Any
    batches: int = 0
    checksum: int = 0

    @classmethod
    def next_of(cls, loader: DataLoader) -> _Pass:
        sampler = _stateful_sampler(loader)
        state = None if sampler is None else copy.deepcopy(sampler.state_dict())
        return cls(dict(random._shuffles), state)

    def count(self, indices: np.ndarray) -> None:
        self.batches += 1
        self.checksum = zlib.crc32(np.ascontiguousarray(indices, "<i8").data, self.checksum)


class Position:
    def __init__(self) -> None:
        self.observers: list[Callable[[], None]] = []
        """Called between iterations: before each batch is drawn, and after the last."""
        self._restored: _Pass | None = None
        self._open: list[_Pass] = []
        """The passes that are being iterated. The one that moved last comes last."""
        self._latest: _Pass | None = None

    def walk(self, loader: DataLoader) -> Iterator[np.ndarray]:
        """The indices of each batch that is left."""
        current, batches = _Pass.next_of(loader), None
        try:
            while True:
                self._forget(current)
                self._open.append(current)
                self._latest = current
                for observe in self.observers:
                    observe()
                if self._restored:
                    self._forget(current)
                    current, self._restored = self._restored, None
                    self._open.append(current)
                    self._latest, batches = current, _replayed(loader, current)
                elif batches is None:
                    batches = _batches(loader)
                if (indices := next(batches, None)) is None:
                    return
                current.count(indices)
                yield indices
        finally:
            self._forget(current)

    def state(self, loader: DataLoader, reopen: bool = False) -> dict[str, Any]:
        """A pass that has ended gives way to the next, unless `reopen`."""
        ended = self._latest if reopen else None
        current = self._restored or (self._open[-1] if self._open else ended)
        return {
            "samples": len(loader.dataset),
            "batch_size": loader.batch_size,
            "shuffles": random._shuffles[len(loader.dataset)],
            **asdict(current or _Pass.next_of(loader)),
        }

    def restore(self, loader: DataLoader, state: Mapping[str, Any]) -> None:
        if missing := [key for key in self.state(loader) if key not in state]:
            raise ValueError(f"The state lacks {missing}; it is not a DataLoader's.")
        saved = _Pass(*(state[field.name] for field in fields(_Pass)))
        samples, size = len(loader.dataset), loader.batch_size
        if saved.batches and (state["samples"], state["batch_size"]) != (samples, size):
            raise ValueError(
                f"The state is from within a pass over {state['samples']} samples with batch_size="
                f"{state['batch_size']}, but this loader has {samples} and batch_size={size}. "
                "Change those only between epochs."
            )
        if saved.sampler is not None and (sampler := _stateful_sampler(loader)) is not None:
            sampler.set_state_dict(copy.deepcopy(saved.sampler))
        random._shuffles[state["samples"]] = state["shuffles"]
        self._restored = saved

    def _forget(self, ended: _Pass) -> None:
        if ended in self._open:
            self._open.remove(ended)


def _batches(loader: DataLoader) -> Iterator[np.ndarray]:
    return map(loader._checked, loader.batch_sampler)


def _replayed(loader: DataLoader, saved: _Pass) -> Iterator[np.ndarray]:
    """Draws the pass's order again and skips what was done, without reading any samples."""
    if not saved.batches:
        saved.earlier_shuffles = dict(random._shuffles)
        return _batches(loader)
    again, shuffles = _Pass({}, None), dict(random._shuffles)
    set_shuffles(saved.earlier_shuffles)
    try:
        batches = _batches(loader)
        for indices in itertools.islice(batches, saved.batches):
            again.count(indices)
    finally:
        set_shuffles(shuffles)
    if again.checksum != saved.checksum:
        warnings.warn(
            f"The loader's first {saved.batches} batches are not those from before it was saved, "
            "so this epoch may repeat or skip samples. Keep the seed and `shuffle` as they were, "
            "and give a random sampler of your own state_dict and set_state_dict.",
            RuntimeWarning,
            stacklevel=4,
        )
    return batches


def set_shuffles(counts: Mapping[int, int]) -> None:
    random._shuffles.clear()
    random._shuffles.update(counts)


def _stateful_sampler(loader: DataLoader) -> Any:
    samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    return next((x for x in samplers if hasattr(x, "set_state_dict")), None)
