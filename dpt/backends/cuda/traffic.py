"""A plan's NCCL calls. They have a stream of their own, so that arithmetic goes on meanwhile."""

import functools
from collections.abc import Callable, Sequence

import cupy
import numpy as np

from collectives.nccl.group import NcclGroup
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.loops import Job, copy_jobs
from dpt.ir.placement import Sharded
from dpt.tensor.device import Array


def all_reduce(comm: NcclGroup, bucket: Array) -> tuple[Queued, Queued]:
    return _aside(functools.partial(comm.queue_all_reduce, bucket))


def all_gather(
    comm: NcclGroup, parts: Sequence[Array], placement: Sharded, whole: Array
) -> list[Job | Queued]:
    """Every worker has as many shards as this one."""
    counts = np.reshape(placement.counts, (comm.size, len(parts)))
    by_rows = whole.swapaxes(0, placement.axis)
    joined = by_rows if by_rows.flags.c_contiguous else cupy.empty(by_rows.shape, whole.dtype)
    first, row_bytes = int(counts[: comm.rank].sum()), joined[:1].nbytes
    calls: list[Job | Queued] = []
    row = first
    for part in parts:
        rows = part.swapaxes(0, placement.axis)
        calls += copy_jobs(rows, joined[row : row + len(rows)])
        row += len(rows)
    flat = joined.reshape(-1).view(np.uint8)
    own, lengths = flat[first * row_bytes : row * row_bytes], (counts.sum(1) * row_bytes).tolist()
    calls += _aside(functools.partial(comm.queue_all_gather, own, flat, lengths))
    return calls if joined is by_rows else [*calls, *copy_jobs(joined, by_rows)]


def reduce_scatter(
    comm: NcclGroup, term: Array, placement: Sharded, share: Array
) -> list[Job | Queued]:
    """Every worker has one shard. NCCL deals only equal shares, so others cost an all-reduce."""
    if len(set(placement.counts)) == 1:
        return list(_aside(functools.partial(comm.queue_reduce_scatter, term, share)))
    return [*all_reduce(comm, term), *copy_jobs(term[placement.span(comm.rank)], share)]


def watch(comm: NcclGroup, ends_step: bool = True) -> None:
    """Have the watchdog see to it that the work queued so far comes to an end."""
    done = cupy.cuda.Event(disable_timing=True)
    done.record(cupy.cuda.get_current_stream())
    comm.watch(done, "a step", ends_step)


def _aside(enqueue: Callable[["cupy.cuda.Stream"], None]) -> tuple[Queued, Queued]:
    """A call that starts the work once all before it is done, and one that waits for it."""
    side = _side_stream()
    ready, done = (cupy.cuda.Event(disable_timing=True) for _ in range(2))

    def start() -> None:
        ready.record(cupy.cuda.get_current_stream())
        side.wait_event(ready)
        enqueue(side)
        done.record(side)

    wait = Queued(lambda: cupy.cuda.get_current_stream().wait_event(done))
    return Queued(start, join=wait), wait


@functools.cache
def _side_stream() -> "cupy.cuda.Stream":
    return cupy.cuda.Stream(non_blocking=True)
