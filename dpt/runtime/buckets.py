"""The ways in which the pieces' buckets of partial sums become their total on every worker."""

import functools

import numpy as np

from collectives import Communicator
from dpt.backends.cpu import lowering
from dpt.backends.cpu.calls import SUMMABLE, Summed
from dpt.backends.cpu.lowering import Call
from dpt.compiler.division import Division
from dpt.ir.op import DType
from dpt.runtime.workspace import Tenant, Workspace

_READ_ALL_BYTES = 64 * 1024


class Buckets:
    """Where one plan's partial sums lie: a slot for each piece, and a last one for totals.

    On one host the slots are shared memory. With neither that nor a fixed order of addition to
    keep, there is just this worker's slot, and the communicator reduces it in place.
    """

    def __init__(
        self,
        comm: Communicator,
        workspace: Workspace,
        division: Division,
        is_ordered: bool,
        has_loops: bool,
    ) -> None:
        self._comm, self._workspace, self._division = comm, workspace, division
        self._has_all_slots = comm._shares_memory or is_ordered
        self.sums_on_read = self._has_all_slots and has_loops

    def reserve(self, slot_bytes: int, tenant: Tenant) -> np.ndarray:
        count = self._division.pieces + 1 if self._has_all_slots else 1
        return self._workspace.reserve(count * slot_bytes, tenant).reshape(count, slot_bytes)

    def own(self, slots: np.ndarray) -> np.ndarray:
        pieces = self._division.own_pieces
        return slots[pieces.start : pieces.stop] if self._has_all_slots else slots

    def all_reduce(
        self, slots: np.ndarray, span: slice, dtype: DType
    ) -> tuple[list[Call], np.ndarray | Summed]:
        """The calls that reduce one bucket, and where its total can be read after them."""
        comm, pieces, buckets = self._comm, self._division.pieces, slots[:, span].view(dtype)
        if not self._has_all_slots:
            return [functools.partial(comm.all_reduce, buckets[0])], buckets[0]

        # A slot is not written again until the next step, which begins with a meeting.
        meet = functools.partial(comm._meet, f"all_reduce({dtype}[{buckets.shape[1]}]) of a step")
        calls: list[Call] = [meet]
        if comm.size > 1 and not comm._shares_memory:
            calls = [lambda: np.copyto(buckets[:-1], comm.all_gather(self.own(buckets)))]
        if not self.sums_on_read or dtype not in SUMMABLE:
            total = np.empty_like(buckets[0])
            return [*calls, functools.partial(add_in_order, buckets[:-1], total)], total
        if not comm._shares_memory or pieces == 2 or buckets[0].nbytes <= _READ_ALL_BYTES:
            return calls, Summed(buckets[0], pieces, slots.strides[0])
        # Reading every bucket would cost more with each piece, so each worker totals a share.
        shares = np.array_split(buckets, comm.size, axis=1)[comm.rank]
        total_share = lowering.copy_call(Summed(shares[0], pieces, slots.strides[0]), shares[-1])
        return [meet, total_share, meet], buckets[-1]


def add_in_order(parts: np.ndarray, total: np.ndarray) -> None:
    total[...] = parts[0]
    with np.errstate(all="ignore"):  # the padding between a bucket's values may hold anything
        for part in parts[1:]:
            total += part
