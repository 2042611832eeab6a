"""The process group of the nccl backend. All but arrays on a GPU go through a host group."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from collectives import arrays, environment, gpus
from collectives.arrays import Array
from collectives.gpus import GpuError
from collectives.group import ProcessGroup, Tag
from collectives.nccl.local_peers import LocalPeers
from collectives.nccl.watchdog import Watchdog

_INVALID_USAGE = 5


def load_nccl() -> ModuleType:
    """CuPy's wrapper, once it has found the library."""
    gpus.count()
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice would compete with ours
        from cupy.cuda import nccl
    if not nccl.available:
        raise GpuError(
            f"The NCCL library was not found. Run {gpus.INSTALL}; "
            "or use the shm or mpi backend, which pass through the host."
        )
    return nccl


class NcclGroup(ProcessGroup):
    backend = "nccl"

    def __init__(self, host: ProcessGroup) -> None:
        self._host = host
        self.rank, self.size = host.rank, host.size
        self.local_rank, self.local_size = host.local_rank, host.local_size
        self._gpu = gpus.select()
        # Otherwise a later call may stop to connect, unwatched and perhaps inside a capture.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        # Registering a graph's buffers may need all ranks, and a rank can capture on its own.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        self._nccl = nccl = load_nccl()
        self._cupy = gpus.load_cupy()
        unique_id = host.broadcast_object(nccl.get_unique_id() if self.rank == 0 else None)
        self._watchdog = Watchdog(self.rank, LocalPeers(host))
        with self._watchdog.watching("NCCL's start"):
            self._comm = self._watchdog.comm = self._connect(unique_id)
            self._warm_up()

    def _connect(self, unique_id: object) -> Any:
        try:
            return self._nccl.NcclCommunicator(self.size, unique_id, self.rank)
        except self._nccl.NcclError as error:
            advice = (
                f"Give each worker its own GPU, or set {environment.SHARE_GPU}=1 to test on one."
                if error.status == _INVALID_USAGE
                else "Set NCCL_DEBUG=WARN to see why."
            )
            raise GpuError(f"NCCL did not start on rank {self.rank} ({error}). {advice}") from None

    def _warm_up(self) -> None:
        stream = self._cupy.cuda.get_current_stream()
        numbers = self._cupy.zeros(self.size, np.float32)
        self.queue_all_reduce(numbers, stream)
        data = arrays.bytes_of(numbers)
        for lengths in ([1] * self.size, [1] + [0] * (self.size - 1)):
            self.queue_all_gather(data[self.rank :][: lengths[self.rank]], data, lengths, stream)
        stream.synchronize()

    # For a training engine. These make no handshake, and a graph can capture what they queue.

    def queue_all_reduce(self, flat: Array, stream: Any, op: str = "sum") -> None:
        """Combine a dense array in place. Hold it until `stream` has got that far."""
        if flat.size:
            ptr, nccl = flat.data.ptr, self._nccl
            kind, how = (getattr(nccl, f"NCCL_{name.upper()}") for name in (flat.dtype.name, op))
            self._comm.allReduce(ptr, ptr, flat.size, kind, how, stream.ptr)

    def queue_reduce_scatter(self, whole: Array, share: Array, stream: Any) -> None:
        """Give each rank its equal share of the sum of dense arrays."""
        nccl, sent, received = self._nccl, whole.data.ptr, share.data.ptr
        kind = getattr(nccl, f"NCCL_{share.dtype.name.upper()}")
        self._comm.reduceScatter(sent, received, share.size, kind, nccl.NCCL_SUM, stream.ptr)

    def queue_all_gather(
        self, mine: Array, joined: Array, lengths: Sequence[int], stream: Any
    ) -> None:
        """Join the ranks' bytes. `mine` may be this rank's own part of `joined`."""
        nccl, target = self._nccl, joined.data.ptr
        if not any(lengths):
            return
        if len(set(lengths)) == 1:
            self._comm.allGather(mine.data.ptr, target, lengths[0], nccl.NCCL_UINT8, stream.ptr)
            return
        nccl.groupStart()
        try:
            for root, length in enumerate(lengths):
                if length:
                    source = mine.data.ptr if root == self.rank else target
                    self._comm.broadcast(source, target, length, nccl.NCCL_UINT8, root, stream.ptr)
                target += length
        finally:
            nccl.groupEnd()

    def watch(self, event: Any, what: str, ends_exchange: bool = True) -> None:
        """End the process unless `event`, recorded outside a capture, happens in time."""
        self._watchdog.watch(event, what, ends_exchange)

    # Arrays on a GPU. The work is queued on the current stream, and the host does not wait for it.

    def _all_reduce_on_gpu(self, call: str, flat: Array, op: str) -> None:
        cupy, kind = self._cupy, "f" if arrays.is_bfloat16(flat.dtype) else flat.dtype.kind
        with self._collective(call, flat) as stream:
            if kind == "b":  # NCCL has neither booleans nor 16-bit integers
                as_bits = {"sum": "max", "prod": "min"}.get(op, op)
                self.queue_all_reduce(flat.view(np.uint8), stream, as_bits)
            elif kind in "iu" and flat.itemsize == 2:
                wide = flat.astype(np.int32)
                self.queue_all_reduce(wide, stream, op)
                flat[...] = wide
            elif kind == "f" and op in ("max", "min"):  # NCCL does not promise to keep a NaN
                is_nan = cupy.isnan(flat)
                self.queue_all_reduce(is_nan.view(np.uint8), stream, "max")
                self.queue_all_reduce(flat, stream, op)
                flat[...] = cupy.where(is_nan, flat.dtype.type(np.nan), flat)
            else:
                self.queue_all_reduce(flat, stream, op)

    def _broadcast_on_gpu(self, call: str, data: Array, root: int) -> None:
        ptr, kind = data.data.ptr, self._nccl.NCCL_UINT8
        with self._collective(call, data) as stream:
            if data.size:
                self._comm.broadcast(ptr, ptr, data.size, kind, int(root), stream.ptr)

    def _all_gather_on_gpu(
        self, call: str, mine: Array, joined: Array, lengths: Sequence[int]
    ) -> None:
        with self._collective(call, mine) as stream:
            self.queue_all_gather(mine, joined, lengths, stream)

    @contextlib.contextmanager
    def _collective(self, call: str, array: Array) -> Iterator[Any]:
        for gpu in (array.device.id, self._cupy.cuda.Device().id):
            if gpu != self._gpu:
                raise ValueError(
                    f"Rank {self.rank} communicates from GPU {self._gpu}, but {call} was made on "
                    f"GPU {gpu}. Call collectives.gpus.select() in each thread that makes arrays."
                )
        self._agree(call)
        yield (stream := self._cupy.cuda.get_current_stream())
        if not stream.is_capturing():
            self.watch(stream.record(), call)

    # Handshakes, and arrays on the host.

    def handshake(self, tag: Tag, note: bytes = b"", detail: str = "") -> list[bytes]:
        self._watchdog.hold_if_failing()
        return self._host.handshake(tag, note, detail)

    def _exchange(self, record: bytes) -> list[bytes]:
        return self._host._exchange(record)

    def _all_reduce(self, call: str, flat: np.ndarray, op: str) -> None:
        self._host._all_reduce(call, flat, op)

    def _broadcast(self, call: str, data: np.ndarray, root: int) -> None:
        self._host._broadcast(call, data, root)

    def _all_gather(self, mine: np.ndarray, joined: np.ndarray, lengths: Sequence[int]) -> None:
        self._host._all_gather(mine, joined, lengths)

    def _all_to_all(self, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]) -> None:
        self._host._all_to_all(sent, received)
