"""The collectives of a worker's program that are not reduced in buckets."""

from collections.abc import Sequence

import numpy as np

from collectives import Communicator
from dpt.ir.placement import Placement, Sharded
from dpt.ir.program import Operation
from dpt.ops.checks import REQUIRE


def all_gather(
    comm: Communicator, parts: Sequence[np.ndarray], placement: Placement | None
) -> np.ndarray:
    """The whole, from the parts that this worker's shards have."""
    assert isinstance(placement, Sharded)
    own = parts[0] if len(parts) == 1 else np.concatenate(parts, placement.axis)
    return comm.all_gather(own.swapaxes(0, placement.axis)).swapaxes(0, placement.axis)


def require(comm: Communicator, check: Operation, inputs: Sequence[np.ndarray]) -> None:
    """`inputs` has the check's inputs for each of this worker's shards in turn."""
    if failures := inputs[0]:  # on every worker, and all of them should name the same element
        own = [values[bad] for bad, values in zip(inputs[1::3], inputs[2::3], strict=True)]
        culprits = comm.all_gather(np.concatenate(own)[:1])
        REQUIRE.evaluate([failures, np.ones_like(culprits, bool), culprits], check.attrs, bool)  # type: ignore[arg-type]
