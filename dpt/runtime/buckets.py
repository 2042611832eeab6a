"""The ways in which a bucket of partial sums becomes their total on every worker."""

import functools

import numpy as np

from collectives import Communicator
from dpt.backends.cpu import lowering
from dpt.backends.cpu.calls import SUMMABLE, Summed
from dpt.backends.cpu.lowering import Call
from dpt.ir.op import DType
from dpt.runtime.workspace import Workspace

_READ_ALL_BYTES = 64 * 1024


class Buckets:
    """A worker's bucket memory. On one host each worker's is a slot of memory that all can see."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.are_shared = comm._shares_memory and lowering.has_loops()
        if self.are_shared:  # the extra slot is for totals
            self.workspace = Workspace(comm._allocate_shared, comm.size + 1)
        else:
            self.workspace = Workspace()
        self.own_slot = comm.rank if self.are_shared else 0

    def all_reduce(
        self, slots: np.ndarray, span: slice, dtype: DType
    ) -> tuple[list[Call], np.ndarray | Summed]:
        """The calls that reduce one bucket, and where its total can be read after them."""
        comm, buckets = self._comm, slots[:, span].view(dtype)
        if not self.are_shared or dtype not in SUMMABLE:
            own = buckets[self.own_slot]
            return [functools.partial(comm.all_reduce, own)], own

        # A slot is not written again until the next step, which begins with a meeting.
        meet = functools.partial(comm._meet, f"all_reduce({dtype}[{buckets.shape[1]}]) of a step")
        if comm.size == 2 or buckets[0].nbytes <= _READ_ALL_BYTES:
            return [meet], Summed(buckets[0], comm.size, slots.strides[0])
        # Reading every bucket would cost more with each worker, so each one totals a share.
        shares = np.array_split(buckets, comm.size, axis=1)[comm.rank]
        total_share = lowering.copy_call(Summed(shares[0], comm.size, slots.strides[0]), shares[-1])
        return [meet, total_share, meet], buckets[-1]
