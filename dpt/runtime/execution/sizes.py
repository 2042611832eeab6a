"""The sizes that a run finds for its symbols: from ragged feeds, and from the results of ops."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dpt.backends.base import Backend
from dpt.compiler.ragged import shard_tokens
from dpt.compiler.specialize import check_sizes
from dpt.ir.dims import Symbol, is_bound, substitute
from dpt.ir.program import Operation, Value
from dpt.ops.checks import DataError
from dpt.ops.found_sizes import MEASURE
from dpt.runtime.feeds import Feed, ShardedBatch
from dpt.tensor.device import Array, Device
from dpt.tensor.ragged import Ragged, token_count


class Sizes(dict[Symbol, int]):
    def __init__(self, assumptions: Sequence[Operation] = ()) -> None:
        self._assumptions = assumptions

    def feed(self, feed_op: Operation, feeds: Mapping[str, Feed]) -> np.ndarray:
        """The rows that a feed op stands for."""
        attrs = feed_op.attrs
        feed = feeds[attrs["name"]]
        if isinstance(feed, Ragged):
            self._bind_tokens(feed, attrs)
            feed = getattr(feed, attrs["part"])
        if "start" not in attrs:
            return feed.read() if isinstance(feed, ShardedBatch) else feed
        start, length = attrs["start"], attrs["length"]
        if "part" in attrs:
            start, length = substitute((start, length), self)
        if isinstance(feed, ShardedBatch):
            return feed.own[start - feed.first_row :][:length]
        return feed[start : start + length]

    def _bind_tokens(self, feed: Ragged, attrs: Mapping[str, Any]) -> None:
        tokens, samples = attrs["tokens"], attrs.get("split")
        if isinstance(tokens, Symbol) and tokens not in self:
            self[tokens] = len(feed.tokens)
            lengths = iter(feed.lengths.tolist())
            for shard, count in enumerate(samples.counts if samples else ()):
                self[shard_tokens(tokens, shard)] = sum(itertools.islice(lengths, count))

    def of(self, shape: Sequence[Any]) -> tuple[int, ...] | None:
        """None if it is only the op that gives this shape that can tell."""
        sizes = substitute(tuple(shape), self)
        return sizes if is_bound(sizes) else None

    def attrs(self, operation: Operation) -> dict[str, Any]:
        return {key: substitute(item, self) for key, item in operation.attrs.items()}

    def evaluate(
        self, operation: Operation, inputs: Sequence[Array], runner: Device | Backend
    ) -> dict[Value, Array]:
        """Run the array kernel, and learn any size that its results decide."""
        dtypes = [value.dtype for value in operation.outputs]
        arrays = runner.evaluate(operation.op, inputs, self.attrs(operation), dtypes)
        results = dict(zip(operation.outputs, arrays, strict=True))
        for value, array in results.items():
            for dim, size in zip(value.shape, array.shape, strict=True):
                if isinstance(dim, Symbol) and not dim.operands:
                    self.setdefault(dim, size)
        if operation.op is MEASURE and int(inputs[0]) >= 0:
            self._confirm(operation)
        return results

    def _confirm(self, measure: Operation) -> None:
        """Native kernels trust their shapes. All workers get here, before any state is written."""
        for operation in self._assumptions:
            try:
                check_sizes(operation, self)
            except ValueError as error:
                raise DataError(
                    f"The sizes computed at {measure.source}, {self.of(measure.attrs['dims'])}, "
                    f"do not fit what follows. The op that failed is {error}"
                ) from None


def confirm_sizes(assumptions: Iterable[Operation], feeds: Mapping[str, Feed]) -> None:
    """All workers have the whole of a ragged feed, so they all raise or none does."""
    for operation in assumptions:
        counts = {name: len(x.tokens) for name, x in feeds.items() if isinstance(x, Ragged)}
        try:
            check_sizes(operation, {token_count(name): n for name, n in counts.items()})
        except ValueError as error:
            raise DataError(
                f"The ragged inputs' numbers of tokens, {counts}, do not fit. What goes with "
                f"the tokens needs one entry for each. The op that failed is {error}"
            ) from None
