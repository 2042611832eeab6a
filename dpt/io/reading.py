"""Calls the user's code, so that a sample depends on its number, the epoch and the seed alone."""

import contextlib
import functools
import hashlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dpt.distributed import get_rank
from dpt.io.batches import Draw
from dpt.io.buffers import RefillGuard, copied
from dpt.io.collate import Collator
from dpt.io.generators import GlobalState, borrowed_globals, held_generators, seed_globals
from dpt.ops.random import own_draws
from dpt.runtime.feeds import full_digest
from dpt.runtime.nesting import map_leaves

T = TypeVar("T")
Transform = Callable[[Any, "np.random.Generator"], Any]  # NumPy loads it on first use
Collate = Callable[[list[Any]], Any]

_STORES = (list, tuple, range, dict, np.ndarray, np.memmap)
_SPREAD = 0x9E3779B97F4A7C15  # odd, so that no two samples of a pass share a seed


@dataclass
class Randomness:
    """What a loader has learned of the generators that the user's code draws from."""

    uses_globals: bool = False
    has_warned: bool = False
    """Of a generator that the user's code holds."""
    unexplained_draws: int = 0
    """How often the global generators have moved while threads were reading ahead."""


class _Thread(threading.local):
    is_ahead = False


_thread = _Thread()


class Reader:
    """How the samples of one pass are read. `key` is what all of their draws depend on.

    Its last element is the rank of a local stream.
    """

    def __init__(
        self,
        transform: Transform | None,
        collate_fn: Collate | None,
        key: tuple[int, ...],
        threads: int,
        randomness: Randomness,
    ) -> None:
        self.transform, self.collate_fn, self.randomness = transform, collate_fn, randomness
        self.collate = Collator()
        self._key = key
        self._sample_seed, self._batch_seed = _seed_of(key), _seed_of(key[:-1])
        # Rows that are read on demand must not disturb a data set that is fit for one thread only.
        self._turn = threading.RLock() if threads == 1 else contextlib.nullcontext()
        self._sample_guard = RefillGuard() if threads > 1 else None
        self._batch_guard = RefillGuard() if threads > 1 else None

    def only_gathers(self, dataset: Any) -> bool:
        """Whether a batch is a copy of rows from dpt's own arrays, with none of the user's code."""
        return _takes_batches(dataset) and self.transform is None and self.collate_fn is None

    def fields(self, draw: Draw) -> Any:
        if self.only_gathers(draw.dataset):
            return draw.dataset[draw.indices]
        if self.collate_fn is None:
            return self.collate(self.samples(draw), draw.indices)
        return self.collated(lambda: self.samples(draw), full_digest(draw.numbers))

    def samples(self, draw: Draw) -> list[Any]:
        dataset, indices, numbers = draw.dataset, draw.indices.tolist(), draw.numbers.tolist()
        is_stored = type(dataset) in _STORES or _takes_batches(dataset)
        if is_stored and self.transform is None:
            return [dataset[index] for index in indices]
        index_of = dict(zip(numbers, indices, strict=True))

        def read(number: int) -> tuple[Any, Any]:
            return self._sample(dataset, is_stored, index_of[number], number)

        with self._turn:
            return self._each(read, numbers, self._sample_seed, self._sample_guard)

    def collated(self, samples: Callable[[], list[Any]], number: int) -> Any:
        """What `collate_fn` makes of them. `number` tells the batch from the pass's others."""

        def collate(number: int) -> tuple[Any, Any]:
            # A try that is dropped may have written to its samples, so the next reads its own.
            batch = self.collate_fn(unused.pop() if unused else samples())  # type: ignore[misc]
            return map_leaves(_own_array, batch), batch

        unused = [samples()]
        with self._turn:
            return self._each(collate, [number], self._batch_seed, self._batch_guard)[0]

    def _sample(self, dataset: Any, is_stored: bool, index: int, number: int) -> tuple[Any, Any]:
        """It, and what the user's code returned on the way."""
        try:
            item = dataset[index]
            if self.transform is None:
                return copied(item), item
            rng = np.random.default_rng((*self._key, number))
            changed = self.transform(copied(item, to_write=True), rng)
            return copied(changed), (None if is_stored else item, changed)
        except Exception as error:
            error.add_note(f"Raised while reading sample {index}.")
            raise

    def _each(
        self,
        work: Callable[[int], tuple[Any, Any]],
        numbers: Sequence[int],
        seed: int,
        guard: RefillGuard | None,
    ) -> list[Any]:
        """Seeding the global generators is slow, so it begins when they are first seen to move."""

        def seeded(number: int, seeds_globals: bool) -> tuple[Any, Any]:
            own_draws.seed = own = seed + number * _SPREAD
            if seeds_globals:
                seed_globals(own)
            return work(number)

        def run(seeds_globals: bool) -> list[Any]:
            outer = own_draws.seed
            try:
                if guard:
                    return guard.map(
                        functools.partial(seeded, seeds_globals=seeds_globals), numbers
                    )
                return [seeded(number, seeds_globals)[0] for number in numbers]
            finally:
                own_draws.seed = outer

        if _thread.is_ahead:
            return run(False)
        if not self.randomness.uses_globals:
            before = GlobalState.now()
            try:
                results = run(False)
                if GlobalState.now() == before:
                    return results
            except Exception:
                if GlobalState.now() == before:
                    raise
            before.restore()
            self.randomness.uses_globals = True
        with borrowed_globals():
            return run(True)

    @contextlib.contextmanager
    def ahead(self) -> Iterator[None]:
        """This thread reads while the loop runs, so the global generators are not its to touch."""
        _thread.is_ahead = True
        try:
            yield
        finally:
            _thread.is_ahead = False

    def watching_generators(self, read: Callable[[Draw], T]) -> Callable[[Draw], T]:
        """`read`, which warns if it draws from a generator that cannot be seeded for each sample.

        Looking is slow, so it is done at the pass's batches 1, 2, 4, 8 and so on.
        """
        counter, held = itertools.count(1), None

        def watched(draw: Draw) -> T:
            nonlocal held
            if next(counter).bit_count() > 1 or _thread.is_ahead or self.randomness.has_warned:
                return read(draw)
            if held is None:
                held = {} if self.only_gathers(draw.dataset) else held_generators(self._roots(draw))
            before = {name: state() for name, state in held.items()}
            batch = read(draw)
            if moved := [name for name, state in held.items() if state() != before[name]]:
                self.randomness.has_warned = True
                warn_for_the_job(
                    f"The loader's samples draw from {moved[0]}, so they change with the worker "
                    "count, with threads and on resuming. Use np.random's functions, or the "
                    "generator that `transform` is given."
                )
            return batch

        return watched

    def _roots(self, draw: Draw) -> dict[str, Any]:
        dataset = None if type(draw.dataset) in _STORES else draw.dataset
        return {"dataset": dataset, "transform": self.transform, "collate_fn": self.collate_fn}


def warn_for_the_job(message: str) -> None:
    if get_rank() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _takes_batches(dataset: object) -> bool:
    return hasattr(getattr(type(dataset), "__getitem__", None), "takes_batches")


def _seed_of(key: tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr([*map(int, key)]).encode(), digest_size=8).digest())


def _own_array(field: Any, path: str) -> Any:
    return field.copy() if isinstance(field, np.ndarray) else field
