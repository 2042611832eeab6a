"""A worker's collectives, other than those that are reduced in buckets."""

from collections.abc import Sequence

import numpy as np

from collectives.group import ProcessGroup
from dpt.ir.placement import Sharded
from dpt.ir.program import Operation, Value
from dpt.ops.checks import REQUIRE, DataError, name_line
from dpt.tensor.device import Array, device_of, to_host


def all_gather(comm: ProcessGroup, parts: Sequence[Array], axis: int) -> Array:
    """The whole, from the parts that this worker's shards have."""
    device = device_of(parts[0])
    own = parts[0] if len(parts) == 1 else device.xp.concatenate(parts, axis)
    whole = comm.all_gather(device.download(own).swapaxes(0, axis))
    return device.upload(whole).swapaxes(0, axis)


def gathered_from(gather: Operation) -> Sharded:
    return split_of(gather.inputs[0])


def split_of(value: Value) -> Sharded:
    assert isinstance(value.placement, Sharded)
    return value.placement


def broadcast(comm: ProcessGroup, array: Array) -> None:
    """Give it rank 0's elements. On the host, neither transfer copies anything."""
    if comm.size > 1:
        device = device_of(array)
        comm.broadcast(staged := device.download(array))
        if comm.rank:
            with device.working():
                array[...] = device.upload(staged)


def require(comm: ProcessGroup, check: Operation, inputs: Sequence[Array]) -> None:
    """`inputs` has the check's inputs for each of this worker's shards in turn."""
    if failures := to_host(inputs[0]):  # on every worker, and all should name the same element
        inputs = list(map(to_host, inputs))
        own = [values[bad] for bad, values in zip(inputs[1::3], inputs[2::3], strict=True)]
        fail(check, failures, comm.all_gather(np.concatenate(own)[:1]))


def fail(check: Operation, failures: np.ndarray, culprits: np.ndarray) -> None:
    is_bad = np.ones(culprits.shape[:1], bool)
    try:
        REQUIRE.evaluate([failures, is_bad, culprits], check.attrs, failures.dtype)
    except DataError as error:
        name_line(error, check.source)
        raise
