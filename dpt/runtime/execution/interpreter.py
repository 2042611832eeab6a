"""Runs programs op by op on their array kernels, which is the reference for compiled steps."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from dpt.compiler.ragged import shard_tokens
from dpt.compiler.specialize import check_sizes, size_assumptions
from dpt.ir.dims import Symbol, substitute
from dpt.ir.evaluator import Evaluator, Handler
from dpt.ir.op import Op
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, FETCH, LOAD, STORE
from dpt.ops.checks import DataError, name_line
from dpt.ops.found_sizes import COUNT, MEASURE
from dpt.runtime.feeds import Feed, ShardedBatch
from dpt.tensor.device import Array, Device
from dpt.tensor.mode import current_device
from dpt.tensor.ragged import Ragged, token_count


class KernelEvaluator(Evaluator):
    """The evaluator of arrays. It learns sizes from ragged feeds and from the results of ops."""

    def __init__(self, device: Device, assumptions: Sequence[Operation] = ()) -> None:
        super().__init__()
        self.device, self.assumptions = device, assumptions

    def apply(self, operation: Operation, inputs: list[Array]) -> Sequence[Array]:
        dtypes = [value.dtype for value in operation.outputs]
        try:
            return self.device.evaluate(operation.op, inputs, self.attrs(operation), dtypes)
        except Exception as error:
            name_line(error, operation.source)
            raise

    def fed(self, feed_op: Operation, feeds: Mapping[str, Feed]) -> Array:
        rows = self.device.take(self.rows_of(feed_op, feeds))
        return rows.astype(feed_op.output.dtype, copy=False)

    def rows_of(self, feed_op: Operation, feeds: Mapping[str, Feed]) -> np.ndarray:
        """The rows that a feed op stands for, wherever they are and in their own type."""
        attrs = feed_op.attrs
        feed = feeds[attrs["name"]]
        if isinstance(feed, Ragged):
            self._bind_tokens(feed, attrs)
            feed = getattr(feed, attrs["part"])
        if "start" not in attrs:
            return feed.read() if isinstance(feed, ShardedBatch) else feed
        start, length = attrs["start"], attrs["length"]
        if attrs.get("part") == "tokens":
            start, length = substitute(start, self.sizes), substitute(length, self.sizes)
        if isinstance(feed, ShardedBatch):
            if 0 <= (offset := start - feed.first_row) <= len(feed.own) - length:
                return feed.own[offset : offset + length]
            feed = feed.read()  # the rows were shared out by their tokens
        return feed[start : start + length]

    def _bind_tokens(self, feed: Ragged, attrs: Mapping[str, Any]) -> None:
        tokens, samples = attrs["tokens"], attrs.get("split")
        if isinstance(tokens, Symbol) and tokens not in self.sizes:
            self.sizes[tokens] = len(feed.tokens)
            lengths = iter(feed.lengths.tolist())
            for shard, count in enumerate(samples.counts if samples else ()):
                self.sizes[shard_tokens(tokens, shard)] = sum(itertools.islice(lengths, count))

    def check_sizes(self, measure: Operation, inputs: list[Array]) -> None:
        """Native kernels trust their shapes. All workers get here, before any state is written."""
        if measure.op is not COUNT and (measure.op is not MEASURE or int(inputs[0]) < 0):
            return
        found = self.attrs(measure)["dims"][: 1 if measure.op is COUNT else None]
        for operation in self.assumptions:
            try:
                check_sizes(operation, self.sizes)
            except ValueError as error:
                raise DataError(
                    f"The sizes computed at {measure.source}, {found}, "
                    f"do not fit what follows. The op that failed is {error}"
                ) from None


def window_of(feed_op: Operation) -> slice | EllipsisType:
    """What it takes of a plain array, which has the whole batch."""
    attrs = feed_op.attrs
    return slice(attrs["start"], attrs["start"] + attrs["length"]) if "start" in attrs else ...


def interpret(
    program: Program,
    feeds: Mapping[str, Feed],
    load: Callable[[str], Array],
    observe: Callable[[Operation, Mapping[Value, Array]], None] | None = None,
) -> tuple[list[np.ndarray], dict[str, Array]]:
    """The fetches, and the state to store. Nothing is written, so a failure changes nothing."""
    device, endings, last_reads = current_device(), program.of(FETCH, STORE), program.last_reads()
    handlers: dict[Op, Handler] = {
        FEED: lambda feed, _: [evaluator.fed(feed, feeds)],
        LOAD: lambda operation, _: [device.take(load(operation.attrs["name"]))],
    }
    evaluator = KernelEvaluator(device, size_assumptions(program))
    confirm_sizes(evaluator.assumptions, feeds)
    arrays, kept = evaluator.values, {x.inputs[0] for x in endings}
    for operation in (x for x in program if x.outputs):
        evaluator.evaluate(operation, handlers.get(operation.op))
        if observe:
            observe(operation, arrays)
        for value in last_reads[operation]:
            if value not in kept:
                del arrays[value]
    fetched = [np.array(device.download(arrays[x.inputs[0]]), order="C") for x in program.of(FETCH)]
    return fetched, {x.attrs["name"]: arrays[x.inputs[0]].copy() for x in program.of(STORE)}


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
