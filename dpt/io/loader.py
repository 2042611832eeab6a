"""Batches that are the same at any worker count, of which each worker reads only its own rows."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from collectives import cores
from dpt.distributed import get_rank, get_world_size
from dpt.io.batches import Draw, whole_tensors
from dpt.io.datasets import Dataset, IterableDataset, by_position, is_mapped
from dpt.io.own_rows import joined, read_share
from dpt.io.position import STREAM_LENGTH, Batches, Pass, Position, Source, sampled_draws
from dpt.io.prefetch import prefetched
from dpt.io.reading import Collate, Randomness, Reader, Transform, warn_for_the_job
from dpt.io.samplers import BatchSampler, Sampler, WeightedRandomSampler, refuse_iterator
from dpt.io.shards import Audit, ShardedPass
from dpt.io.streams import Stream
from dpt.ir.placement import split_evenly
from dpt.runtime.debugging.timeline import waited_for
from dpt.tensor.registry import register

_TRANSFORMING, _SHUFFLING = 1, 2


class DataLoader:
    """Iterates over a data set in whole batches, which a step shares out among the workers.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or an `IterableDataset`.
        batch_sampler: Yields the indices of each whole batch, in place of the next three arguments.
        batch_size: The number of samples in a batch, over all workers.
        shuffle: Whether the order is new each epoch. `dpt.seed` decides it.
        drop_last: Whether to leave out a last batch that is smaller.
        collate_fn: Makes a batch from the list of all its samples. By default, each field is
            stacked.
        num_workers: How many threads read ahead.
        prefetch_factor: How many batches each of them reads ahead.
        transform: `transform(sample, rng)` changes each sample, with a NumPy generator of its own.
        shuffle_buffer: For a stream, how many samples to shuffle at a time.
        local: Whether each worker has a stream of its own.

    Example:
        >>> rows = dpt.io.TensorDataset([np.ones((10, 4)), np.arange(10)])
        >>> [x.shape for x, label in dpt.io.DataLoader(rows, batch_size=6, shuffle=True)]
        [[6, 4], [4, 4]]
    """

    def __init__(
        self,
        dataset: Dataset | IterableDataset,
        *,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        transform: Transform | None = None,
        shuffle_buffer: int | None = None,
        local: bool = False,
    ) -> None:
        for name, function in {"collate_fn": collate_fn, "transform": transform}.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
        _require_at_least(0, num_workers=num_workers)
        _require_at_least(1, prefetch_factor=prefetch_factor, shuffle_buffer=shuffle_buffer)
        self.dataset: Any = by_position(dataset)
        self._parts = get_world_size() if local else 1
        """How many different streams make up a batch."""
        self._stream: Stream | None = None
        if _is_stream(self.dataset):
            if batch_sampler is not None or (shuffle and shuffle_buffer is None):
                raise ValueError(
                    "A stream can only be read in order, so it takes no batch_sampler. To shuffle "
                    "it, say how many samples to hold in memory, as in shuffle_buffer=10_000."
                )
            share = _share(batch_size, self._parts)
            self._stream = Stream(self.dataset, share, drop_last, shuffle_buffer)
        elif local or shuffle_buffer is not None:
            raise ValueError(
                "local and shuffle_buffer are for an IterableDataset. The loader itself shuffles "
                "a data set that has indices, and splits it among the workers."
            )
        elif batch_sampler is None:
            batch_sampler = BatchSampler(self.dataset, None, shuffle, batch_size, drop_last)
        elif batch_size != 1 or shuffle or drop_last:
            raise ValueError(
                "A batch_sampler decides the batches itself, so leave out batch_size, shuffle and "
                "drop_last."
            )
        else:
            _check_sampler(batch_sampler, len(self.dataset))
        refuse_iterator("batch_sampler", batch_sampler)
        self.batch_sampler: Any = batch_sampler
        self.collate_fn, self.transform, self.local = collate_fn, transform, local
        self.num_workers, self.prefetch_factor = num_workers, prefetch_factor
        self._batch_size, self._shuffles = batch_size, bool(shuffle or shuffle_buffer)
        self._audit, self._position, self._randomness = Audit(), Position(), Randomness()

    def __len__(self) -> int:
        if self._stream is None:
            return len(self.batch_sampler)
        if self.local:
            raise TypeError("A DataLoader(local=True) has no length: the longest stream decides.")
        return self._stream.batch_count()

    @property
    def batch_size(self) -> int | None:
        """The number of samples in a whole batch, or None if the batch sampler does not say."""
        return self._batch_size if self._stream else getattr(self.batch_sampler, "batch_size", None)

    def __iter__(self) -> Iterator[Any]:
        register(self)
        return self._position.walk(self._source)

    __call__ = __iter__

    def state_dict(self) -> dict[str, Any]:
        """How far the pass in progress has come. A batch counts as done once it is yielded.

        With `local`, every worker must call this.
        """
        return self._position.state(self._source())

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next batch will be the one that followed when the state was taken."""
        self._position.restore(self._source(), state_dict)

    def _source(self) -> Source:
        samples = STREAM_LENGTH if self._stream else len(self.dataset)
        samplers = self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        stateful = next((x for x in samplers if hasattr(x, "set_state_dict")), None)
        length = samplers[1]._shuffled_length() if isinstance(samplers[1], Sampler) else None
        order, streams = (self._shuffles, length, stateful), (self._stream, self._parts)
        return Source(samples, self.batch_size, *order, *streams, self._batches)

    def _batches(self, current: Pass) -> Batches:
        """Those that are left of the pass, each with the draw that it was read from."""
        key = current.seed % 2**64, current.epoch, get_rank() if self.local else 0
        code = self.transform, self.collate_fn
        reader = Reader(*code, (_TRANSFORMING, *key), self.num_workers, self._randomness)
        if self._stream and current.bookmark:
            draws = self._stream.draws((_SHUFFLING, *key), current.batches, current.bookmark)
        else:
            sampler = self.batch_sampler
            is_each_once = type(sampler) is BatchSampler and sampler.sampler is None
            counts_repeats = not (is_each_once or reader.only_gathers(self.dataset))
            draws = sampled_draws(self.dataset, sampler, current, counts_repeats)
        with contextlib.closing(self._read(reader, draws)) as batches:
            whole = joined(batches, reader, current.batches) if self._parts > 1 else batches
            yield from waited_for(whole)

    def _read_function(self, reader: Reader) -> Callable[[Draw], tuple[Draw, Any]]:
        rank, workers = get_rank(), get_world_size()
        if self._parts > 1:
            return functools.partial(read_share, reader)
        if workers == 1 or cores.bitwise_shards():  # bitwise steps take all rows
            return lambda draw: (draw, whole_tensors(reader.fields(draw)))
        return ShardedPass(reader, rank, workers, self._audit).read

    def _read(self, reader: Reader, draws: Iterator[Draw]) -> Batches:
        read = reader.watching_generators(self._read_function(reader))
        is_in_memory = reader.only_gathers(self.dataset) and not is_mapped(self.dataset)
        if not self.num_workers or is_in_memory:  # a thread's hand-over costs more than the copy
            yield from (read(draw) for draw in draws)
            return
        ahead, is_stream = self.num_workers * self.prefetch_factor, self._stream is not None
        batches = prefetched(read, reader, draws, self.num_workers, ahead, is_stream)
        for draw, batch in batches:
            try:
                yield draw, batch
            except GeneratorExit:  # leave the stream where it would be had nothing been read ahead
                batches.close()
                if self._stream:
                    self._stream.set_state(draw.state_after)
                raise


def _is_stream(dataset: object) -> bool:
    if isinstance(dataset, IterableDataset):
        return True
    if isinstance(dataset, Mapping) and isinstance(next(iter(dataset), None), str):
        raise TypeError(
            "A data set is read by sample number, so a dict of columns is not one. Use "
            "TensorDataset([inputs, labels]), or a pandas frame."
        )
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
        return False
    raise TypeError(
        f"A data set needs __getitem__ and __len__; {dataset!r} lacks them. For a stream, derive "
        "from dpt.io.IterableDataset and define __iter__."
    )


def _check_sampler(batch_sampler: object, samples: int) -> None:
    if isinstance(batch_sampler, Sampler) and type(batch_sampler).__module__.startswith("dpt."):
        raise TypeError(
            f"A {type(batch_sampler).__name__} yields single indices. Group them, as in "
            "batch_sampler=dpt.io.BatchSampler(sampler=sampler, batch_size=32)."
        )
    sampler = getattr(batch_sampler, "sampler", None)
    if isinstance(sampler, WeightedRandomSampler) and len(sampler.weights) < samples:
        warn_for_the_job(
            f"The sampler has {len(sampler.weights)} weights, so it never draws the rest of the "
            f"{samples} samples. Give it a weight for each sample, not for each class."
        )


def _share(batch_size: int, parts: int) -> int:
    """How many of a batch's samples this worker's stream supplies."""
    _require_at_least(1, batch_size=batch_size)
    if batch_size < parts:
        raise ValueError(
            f"batch_size counts the whole batch, so {batch_size} leaves some of the {parts} local "
            f"streams unread. Make it at least {parts}."
        )
    return split_evenly(batch_size, parts).counts[get_rank()] if parts > 1 else batch_size


def _require_at_least(least: int, **numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and operator.index(number) < least:
            raise ValueError(f"{name} must be at least {least}, not {number}.")
