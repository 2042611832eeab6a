"""The collectives of sharded weights, through the host. Shards are runs of rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from collectives.group import ProcessGroup
from dpt.ir.placement import Sharded, split_evenly
from dpt.tensor.device import Array, device_of, to_host


def reduce_scatter(
    comm: ProcessGroup, terms: Sequence[Array], shares: Sequence[Array], split: Sharded
) -> None:
    """Give each of this worker's shards its rows of the sum of all shards' terms, in order."""
    shards, rows = _shards_by_rank(comm, split), _rows_by_rank(comm, split)
    own, device = rows[comm.rank], device_of(terms[0])
    addends: dict[int, np.ndarray] = {}
    for turn in range(len(shards[0])):  # the first rank has the most
        term = to_host(terms[min(turn, len(terms) - 1)])
        sent = [term[span] if turn < len(terms) else term[:0] for span in rows]
        lengths = [len(term[own]) * (turn < len(theirs)) for theirs in shards]
        received = comm.all_to_all(sent, lengths)
        addends |= {x[turn]: part for x, part in zip(shards, received, strict=True) if x[turn:]}
    for shard, share in zip(shards[comm.rank], shares, strict=True):
        span = slice(split.span(shard).start - own.start, split.span(shard).stop - own.start)
        first, second, *rest = (addends[i][span] for i in sorted(addends))
        with np.errstate(all="ignore"):
            total = np.add(first, second, out=share if isinstance(share, np.ndarray) else None)
            for addend in rest:
                total += addend
        if total is not share:
            share[...] = device.upload(total)


def look_up(
    comm: ProcessGroup,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    split: Sharded,
    is_bag: bool,
) -> None:
    """Carry out a lookup op for all of this worker's shards, which ask for each row only once."""
    tables, device = inputs[::2], device_of(inputs[0])
    results = outputs[::2] if is_bag else outputs  # just one, if all shards have the same ids
    ids = [to_host(x).clip(0, sum(split.counts) - 1) for x in inputs[1::2][: len(results)]]
    wanted = np.unique(np.concatenate([x.ravel() for x in ids]).astype(np.int64))
    rows = _fetch(comm, tables, wanted, split)
    for i, (own_ids, result) in enumerate(zip(ids, results, strict=True)):
        if is_bag:
            used, ranks = np.unique(own_ids.ravel(), return_inverse=True)
            result[: len(used)] = device.upload(rows[wanted.searchsorted(used)])
            slots = outputs[2 * i + 1]
            slots[...] = device.upload(ranks.reshape(own_ids.shape).astype(slots.dtype))
        else:
            result[...] = device.upload(rows.take(wanted.searchsorted(own_ids), 0))


def _fetch(
    comm: ProcessGroup, tables: Sequence[Array], ids: np.ndarray, split: Sharded
) -> np.ndarray:
    """The rows of these distinct, rising ids, from whichever workers have them."""
    questions = _cut(ids, _rows_by_rank(comm, split))
    lengths = [len(x) for x in questions]
    asked = comm.all_gather(np.array([lengths]))[:, comm.rank].tolist()
    spans = [split.span(shard) for shard in _shards_by_rank(comm, split)[comm.rank]]
    device, answers = device_of(tables[0]), []
    for theirs in comm.all_to_all(questions, asked):
        by_shard = zip(tables, _cut(theirs, spans), spans, strict=True)
        found = [table.take(device.upload(x - span.start), 0) for table, x, span in by_shard]
        answers.append(np.concatenate([to_host(x) for x in found]))
    return np.concatenate(comm.all_to_all(answers, lengths))


def _cut(ids: np.ndarray, spans: Sequence[slice]) -> list[np.ndarray]:
    """Rising ids, by the span of rows in which they lie."""
    return np.split(ids, ids.searchsorted([span.start for span in spans[1:]]))


def _shards_by_rank(comm: ProcessGroup, split: Sharded) -> list[range]:
    counts = split_evenly(len(split.split), comm.size).counts
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _rows_by_rank(comm: ProcessGroup, split: Sharded) -> list[slice]:
    shards = _shards_by_rank(comm, split)
    return [slice(split.span(x[0]).start, split.span(x[-1]).stop) for x in shards]
