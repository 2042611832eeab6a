"""The ways in which the pieces' buckets of partial sums become their total on every worker."""

import functools
import math

import numpy as np

from collectives.arrays import shares
from collectives.group import Tag
from dpt.backends import exchange
from dpt.backends.base import Backend, Call, Summed
from dpt.compiler.assignment import ShardAssignment
from dpt.ir.op import DType
from dpt.runtime.execution.workspace import Tenant, Workspace, is_shared
from dpt.tensor.device import Array

_READ_ALL_BYTES = 64 * 1024
_READ_BOTH_BYTES = 2**20


class Buckets:
    """Where one plan's partial sums lie: a slot for each piece, and a last one for totals.

    On one host the slots are shared memory. With neither that nor a fixed order of addition to
    keep, there is just this worker's slot, and the communicator reduces it in place.

    Workers that share their state `stream` the large buckets, and have no slot for totals.
    """

    def __init__(
        self, backend: Backend, assignment: ShardAssignment, is_ordered: bool, streams: bool = False
    ) -> None:
        self._backend, self._assignment, self._streams = backend, assignment, streams
        self.are_shared = streams or is_shared(backend.device, backend.comm)
        self._has_all_slots = self.are_shared or is_ordered
        self._is_ordered = is_ordered
        self._slots = assignment.pieces + (not streams) if self._has_all_slots else 1
        self.sums_on_read = self._has_all_slots and bool(backend.summable)

    def streamed_from(self, bucket_bytes: float) -> float:
        """The bytes from which a bucket is worth a second barrier, as a full one always is."""
        of_two = math.inf if self._is_ordered else _READ_BOTH_BYTES
        worthwhile = of_two if self._assignment.pieces == 2 else _READ_ALL_BYTES + 1
        return min(worthwhile, bucket_bytes) if self._streams else math.inf

    def fit(self, workspace: Workspace, slot_bytes: int) -> bool:
        return self._slots * slot_bytes <= workspace.nbytes

    def reserve(self, workspace: Workspace, slot_bytes: int, tenant: Tenant) -> Array:
        return workspace.reserve(self._slots * slot_bytes, tenant).reshape(self._slots, slot_bytes)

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

    def stream(self, slots: Array, span: slice, total: Array) -> list[Call]:
        """Each worker adds up a share into `total`, which all see. Then the slots are free."""
        comm, buckets = self._backend.comm, slots[:, span].view(total.dtype)
        own, barrier = shares(len(total), comm.size)[comm.rank], self._barrier(buckets)
        if total.dtype in self._backend.summable:
            parts = Summed(buckets[0, own], len(buckets), slots.strides[0])
            return [barrier, self._backend.copy(parts, total[own]), barrier]
        return [barrier, functools.partial(add_in_order, buckets[:, own], total[own]), barrier]

    def _barrier(self, buckets: Array) -> Call:
        return self._backend.barrier(Tag.BUCKET, f"{buckets.dtype}[{buckets.shape[1]}]")

    def _add_slots(self, buckets: Array, apart: int) -> tuple[list[Call], Array | Summed]:
        backend, comm, pieces = self._backend, self._backend.comm, self._assignment.pieces
        dtype = buckets.dtype

        def gather() -> None:
            buckets[:-1] = exchange.all_gather(comm, [self.own(buckets)], axis=0)

        # A slot is not written again until the next step, which begins with a handshake.
        barrier = self._barrier(buckets)
        calls: list[Call] = [barrier if comm.size == 1 or self.are_shared else gather]
        if dtype not in backend.summable:
            total = backend.device.empty(buckets.shape[1:], dtype)
            return [*calls, functools.partial(add_in_order, buckets[:pieces], total)], total
        is_small = self._streams or buckets[0].nbytes <= _READ_ALL_BYTES
        if not self.are_shared or pieces == 2 or is_small:
            return calls, Summed(buckets[0], pieces, apart)
        # Reading every bucket would cost more with each piece, so each worker totals a share.
        own = np.array_split(buckets, comm.size, axis=1)[comm.rank]
        add_share = backend.copy(Summed(own[0], pieces, apart), own[-1])
        return [barrier, add_share, barrier], buckets[-1]


def add_in_order(parts: Array, total: Array) -> None:
    total[...] = parts[0]
    with np.errstate(all="ignore"):  # the padding between a bucket's values may hold anything
        for part in parts[1:]:
            total += part
