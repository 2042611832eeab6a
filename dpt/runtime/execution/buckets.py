"""The ways in which the pieces' buckets of partial sums become their total on every worker."""

import functools

import numpy as np

from collectives.group import Tag
from dpt.backends import exchange
from dpt.backends.base import Backend, Call, Summed
from dpt.compiler.assignment import ShardAssignment
from dpt.ir.op import DType
from dpt.runtime.execution.workspace import Tenant, Workspace, is_shared
from dpt.tensor.device import Array

_READ_ALL_BYTES = 64 * 1024


class Buckets:
    """Where one plan's partial sums lie: a slot for each piece, and a last one for totals.

    On one host the slots are shared memory. With neither that nor a fixed order of addition to
    keep, there is just this worker's slot, and the communicator reduces it in place.
    """

    def __init__(self, backend: Backend, assignment: ShardAssignment, is_ordered: bool) -> None:
        self._backend, self._assignment = backend, assignment
        self._is_shared = is_shared(backend.device, backend.comm)
        self._has_all_slots = self._is_shared or is_ordered
        self.sums_on_read = self._has_all_slots and bool(backend.summable)

    def reserve(self, workspace: Workspace, slot_bytes: int, tenant: Tenant) -> Array:
        count = self._assignment.pieces + 1 if self._has_all_slots else 1
        return workspace.reserve(count * slot_bytes, tenant).reshape(count, slot_bytes)

    def own(self, slots: Array) -> Array:
        pieces = self._assignment.own_pieces
        return slots[pieces.start : pieces.stop] if self._has_all_slots else slots

    def all_reduce(
        self, slots: Array, span: slice, dtype: DType
    ) -> tuple[list[Call], list[Call], Array | Summed]:
        """The calls that start to reduce a bucket, those that wait for it, and its total."""
        if not self._has_all_slots:
            bucket = slots[0, span].view(dtype)
            return *self._backend.all_reduce(bucket), bucket
        calls, total = self._add_slots(slots[:, span].view(dtype), slots.strides[0])
        return calls, [], total

    def _add_slots(self, buckets: Array, apart: int) -> tuple[list[Call], Array | Summed]:
        backend, comm, pieces = self._backend, self._backend.comm, self._assignment.pieces
        dtype = buckets.dtype

        def gather() -> None:
            buckets[:-1] = exchange.all_gather(comm, [self.own(buckets)], axis=0)

        # A slot is not written again until the next step, which begins with a handshake.
        barrier = functools.partial(comm.handshake, Tag.BUCKET, b"", f"{dtype}[{buckets.shape[1]}]")
        calls: list[Call] = [barrier if comm.size == 1 or self._is_shared else gather]
        if dtype not in backend.summable:
            total = backend.device.empty(buckets.shape[1:], dtype)
            return [*calls, functools.partial(add_in_order, buckets[:-1], total)], total
        if not self._is_shared or pieces == 2 or buckets[0].nbytes <= _READ_ALL_BYTES:
            return calls, Summed(buckets[0], pieces, apart)
        # Reading every bucket would cost more with each piece, so each worker totals a share.
        shares = np.array_split(buckets, comm.size, axis=1)[comm.rank]
        add_share = backend.copy(Summed(shares[0], pieces, apart), shares[-1])
        return [barrier, add_share, barrier], buckets[-1]


def add_in_order(parts: Array, total: Array) -> None:
    total[...] = parts[0]
    with np.errstate(all="ignore"):  # the padding between a bucket's values may hold anything
        for part in parts[1:]:
            total += part
