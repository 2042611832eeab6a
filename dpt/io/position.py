"""How far a loader has come in its pass through the data, and how it gets back there."""

import copy
import itertools
import reprlib
import warnings
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from collectives.world import connect
from dpt.distributed import get_rank
from dpt.io.batches import Bookmark, Draw
from dpt.io.repeats import with_repeats
from dpt.io.streams import Stream
from dpt.ops import random
from dpt.runtime.workers import signals

Batches = Generator[tuple[Draw, Any], None, None]
_PASS_KEYS = ("earlier_shuffles", "sampler", "batches", "checksum")
_LATER_KEYS = ("epoch", "seed")  # the first checkpoints lack them
STREAM_LENGTH = -1


@dataclass(eq=False)
class Pass:
    """What decided a pass's order and its randomness, and how much of it has been handed out."""

    earlier_shuffles: dict[int, int]
    sampler: Any
    batches: int = 0
    checksum: int = 0
    epoch: int = 0
    seed: int = 0
    bookmark: Bookmark | None = None
    rest: Batches | None = None

    def count(self, draw: Draw) -> None:
        self.batches += 1
        if self.bookmark is None:
            indices = np.ascontiguousarray(draw.indices, "<i8")
            self.checksum = zlib.crc32(indices.data, self.checksum)
        elif draw.bookmark:  # a local stream that has run out keeps its last
            self.bookmark = draw.bookmark

    def stop(self) -> None:
        rest, self.rest = self.rest, None
        if rest is not None:
            rest.close()


class Source(NamedTuple):
    """The data that passes go through, and `read`, which gives the batches left of a pass."""

    samples: int
    batch_size: int | None
    shuffles: bool
    shuffled_length: int | None
    """The length whose count of shuffles decides the order, if that is the sampler's to say."""
    stateful_sampler: Any
    stream: Stream | None
    stream_count: int
    read: Callable[[Pass], Batches]


class Position:
    def __init__(self) -> None:
        self.observers: list[Callable[[bool], None]] = []
        """Called before each batch and after the last, with whether the pass is only beginning."""
        self.end_observers: list[Callable[[], None]] = []
        """Called when a pass turns out to have no batch left."""
        self._epochs = 0
        self._restored: Pass | None = None
        self._before_peek: tuple[Pass, Mapping[str, Any]] | None = None
        """The restored pass and its state, until it is asked for a second batch."""
        self._open: list[Pass] = []
        """The passes that are being iterated. The one that moved last comes last."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a training loop's loader is not that loop's."""
        return vars(self) | {"observers": [], "end_observers": []}

    def walk(self, source: Callable[[], Source]) -> Iterator[Any]:
        """Each batch that is left. `source` is asked late, since a sampler may be replaced."""
        current, is_first = self._next_pass(source()), True
        try:
            while True:
                self._turn_to(current)
                for observe in self.observers:
                    observe(is_first)
                if signals.before_batch:
                    signals.before_batch()
                is_first = False
                if self._restored:
                    self._forget(current)
                    current, self._restored = self._restored, None
                    self._turn_to(current)
                if current.rest is None:
                    current.rest = self._begin(source(), current)
                if (item := next(current.rest, None)) is None:
                    for observe_end in self.end_observers:
                        observe_end()
                    return
                current.count(item[0])
                yield item[1]
                if self._before_peek and self._before_peek[0] is current:
                    self._before_peek = None
        finally:
            self._forget(current)

    @property
    def current(self) -> Pass | None:
        """The pass that gives the next batch, unless that begins a new one."""
        return self._restored or (self._open[-1] if self._open else None)

    @property
    def is_nested(self) -> bool:
        return len(self._open) > 1

    def state(self, source: Source, ended: Pass | None = None) -> dict[str, Any]:
        """A pass that has ended gives way to the next, unless it is given as `ended`."""
        current = self.current or ended or self._next_pass(source)
        state = {
            "samples": source.samples,
            "batch_size": source.batch_size,
            "shuffles": random._shuffles[source.shuffled_length or source.samples],
            **{key: copy.deepcopy(getattr(current, key)) for key in _PASS_KEYS + _LATER_KEYS},
        }
        if current.bookmark:
            own, is_split = asdict(current.bookmark), source.stream_count > 1
            state["streams"] = connect().all_gather_object(own) if is_split else [own]
        return state

    def restore(self, source: Source, state: Mapping[str, Any]) -> None:
        keys = ("samples", "batch_size", "shuffles", *_PASS_KEYS)
        if missing := [key for key in keys if key not in state]:
            raise ValueError(f"The state lacks {missing}; it is not a DataLoader's.")
        saved = Pass(**{key: state[key] for key in _PASS_KEYS + _LATER_KEYS if key in state})
        samples, size = source.samples, source.batch_size
        if saved.batches and (state["samples"], state["batch_size"]) != (samples, size):
            raise ValueError(
                f"The state is from within a pass over {state['samples']} samples with batch_size="
                f"{state['batch_size']}, but this loader has {samples} and batch_size={size}. "
                "Change those only between epochs."
            )
        if source.stream:
            saved.bookmark = _own_bookmark(state, source.stream_count)
        if self._open:
            self._open[-1].stop()  # its threads must not read on
        if source.stream and saved.bookmark:
            source.stream.set_state(saved.bookmark.state)
        if saved.sampler is not None and source.stateful_sampler is not None:
            source.stateful_sampler.set_state_dict(copy.deepcopy(saved.sampler))
        # A count of shuffles is its own length's, and the data may have grown since.
        length = source.shuffled_length if state["samples"] == samples else None
        random._shuffles[length or state["samples"]] = state["shuffles"]
        self._restored, self._before_peek = saved, (saved, state)
        self._epochs = saved.epoch + bool(saved.batches)

    def undo_peek(self, source: Source, once: bool) -> None:
        """Go back if the restored pass was dropped after one batch."""
        if self._before_peek and not self._restored:
            peeked, state = self._before_peek
            if peeked not in self._open and peeked.batches == state["batches"] + 1:
                self.restore(source, state)
                if once:
                    self._before_peek = None

    def _next_pass(self, source: Source) -> Pass:
        sampler = source.stateful_sampler
        state = None if sampler is None else copy.deepcopy(sampler.state_dict())
        bookmark = Bookmark(0, source.stream.state(), 0) if source.stream else None
        return Pass(dict(random._shuffles), state, epoch=self._epochs, bookmark=bookmark)

    def _begin(self, source: Source, current: Pass) -> Batches:
        if not current.batches:
            current.earlier_shuffles = dict(random._shuffles)
            current.seed = random._seed._storage().read().item()
            self._epochs = current.epoch + 1
            if source.shuffles:  # this count goes on even if each epoch has a new loader
                current.epoch = random._shuffles[source.samples]
                if source.stream:
                    random._shuffles[STREAM_LENGTH] += 1
            elif source.shuffled_length:
                current.epoch = random._shuffles[source.shuffled_length]
        return source.read(current)

    def _turn_to(self, current: Pass) -> None:
        if current in self._open:
            self._open.remove(current)
        self._open.append(current)

    def _forget(self, ended: Pass) -> None:
        self._open.remove(ended)
        ended.stop()


def sampled_draws(
    dataset: Any, sampler: Iterable[Sequence[int]], saved: Pass, counts_repeats: bool
) -> Iterator[Draw]:
    """Draws the pass's order again and skips what was done, without reading any samples."""

    def from_the_start() -> Iterator[Draw]:
        draws = map(_checked, itertools.repeat(dataset), sampler)
        return with_repeats(draws, len(dataset)) if counts_repeats else draws

    if not saved.batches:
        return from_the_start()
    again, shuffles = Pass({}, None), dict(random._shuffles)
    set_shuffles(saved.earlier_shuffles)
    try:
        draws = from_the_start()
        for draw in itertools.islice(draws, saved.batches):
            again.count(draw)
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
    return draws


def set_shuffles(counts: Mapping[int, int]) -> None:
    random._shuffles.clear()
    random._shuffles.update(counts)


def _checked(dataset: Any, batch: Sequence[int]) -> Draw:
    """All of the indices, so that the workers refuse a batch together."""
    indices, length = np.asarray(batch), len(dataset)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise ValueError(
            f"A batch_sampler must yield lists of one or more integers, not {reprlib.repr(batch)}."
        )
    if (outside := indices[(indices < 0) | (indices >= length)]).size:
        raise IndexError(
            f"The batch_sampler gave index {outside[0]}, but the data set has {length} samples."
        )
    return Draw(dataset, indices.astype(np.int64))


def _own_bookmark(state: Mapping[str, Any], parts: int) -> Bookmark:
    saved = [Bookmark(**fields) for fields in state.get("streams", ())]
    if len(saved) == parts:
        return saved[get_rank() if parts > 1 else 0]
    if state["batches"] or any(bookmark.state is not None for bookmark in saved):
        raise ValueError(
            f"The state holds places in {len(saved)} streams, but this loader reads {parts}. The "
            "worker count of a DataLoader(local=True) may change only between epochs, and only if "
            "its streams have no state_dict."
        )
    return Bookmark(0, None, 0)
