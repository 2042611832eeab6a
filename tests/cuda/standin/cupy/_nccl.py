"""Stands in for `cupy.cuda.nccl`, between real processes."""

import functools
import operator
import os
import threading
import uuid

import numpy as np

from cupy import _blocks, _cards, _work
from cupy._forward import dtype_named
from cupy._mesh import Mesh, Operation
from cupy.standin import Misuse

_TYPES = [np.dtype(code).name for code in "bBiIlLefd"] + ["bfloat16"]
_OPS = {"SUM": np.add, "PROD": np.multiply, "MAX": np.fmax, "MIN": np.fmin}  # these drop a NaN
_STATUSES = {4: "INVALID_ARGUMENT", 5: "INVALID_USAGE", 6: "REMOTE_ERROR"}
_ID_BYTES = 128

CONSTANTS = {f"NCCL_{name.upper()}": code for code, name in enumerate(_TYPES)}
CONSTANTS |= {f"NCCL_{name}": code for code, name in enumerate(_OPS)}


class NcclError(RuntimeError):
    def __init__(self, status, _reason=""):
        super().__init__(f"NCCL_ERROR_{_STATUSES[status]}: {_reason}")
        self.status = status


class _Group(threading.local):
    def __init__(self):
        self.depth, self.calls = 0, []


_group = _Group()


def groupStart():
    _group.depth += 1


def groupEnd():
    """Nothing in a group is queued before this."""
    if not _group.depth:
        raise NcclError(5, "not in a group")
    _group.depth -= 1
    while not _group.depth and _group.calls:
        _group.calls.pop(0)()


def get_version():
    return 22809


def get_unique_id():
    return f"standin-nccl-{uuid.uuid4()}".encode().ljust(_ID_BYTES)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        if not isinstance(commId, bytes) or len(commId) != _ID_BYTES:
            raise TypeError(f"commId must be {_ID_BYTES} bytes")
        if not 0 <= rank < ndev:
            raise NcclError(4, f"rank {rank} of {ndev}")
        self._rank, self._size, self._device = rank, ndev, _cards.current()
        place = os.environ.get("NCCL_HOSTID"), _cards.visible()[self._device]
        self._mesh = Mesh(commId.decode().strip(), rank, ndev, place)
        places = set(self._mesh.greetings.values())
        if len(places) < ndev:
            raise NcclError(5, "Duplicate GPU detected")
        self._uses_network = len({host for host, _ in places}) > 1

    def rank_id(self):
        return self._rank

    def size(self):
        return self._size

    def device_id(self):
        return self._device

    def check_async_error(self):
        """Only a network connection shows that its other end has gone."""
        if self._uses_network and self._open_mesh().is_deserted():
            raise NcclError(6, "remote process exited or there was a network error")

    def abort(self):
        if not self._mesh.is_closed:
            self._mesh.abort()

    def destroy(self):
        if not self._mesh.is_closed:
            self._mesh.destroy()

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        buffers = (sendbuf, count), (recvbuf, count)
        self._queue(("allReduce", count, op), *buffers, 0, datatype, _reducer(op), stream)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        buffers = (sendbuf, recvcount * self._size), (recvbuf, recvcount)
        start, reduce = self._rank * recvcount, _reducer(op)

        def share(parts):
            return reduce(parts)[start : start + recvcount]

        self._queue(("reduceScatter", recvcount, op), *buffers, start, datatype, share, stream)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        buffers, offset = ((sendbuf, count), (recvbuf, count * self._size)), -self._rank * count
        self._queue(("allGather", count), *buffers, offset, datatype, np.concatenate, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        if not 0 <= root < self._size:
            raise NcclError(4, f"invalid root {root}")
        buffers = (sendbuff, count * (root == self._rank)), (recvbuff, count)
        call = "broadcast", count, root
        self._queue(call, *buffers, 0, datatype, operator.itemgetter(root), stream)

    def _open_mesh(self):
        if self._mesh.is_closed:
            raise NcclError(4, "the communicator has been destroyed")
        return self._mesh

    def _queue(self, call, sent, received, offset, datatype, combine, stream):
        """In place, what is received starts `offset` elements after what is sent."""
        if not 0 <= datatype < len(_TYPES):
            raise NcclError(4, f"invalid type {datatype}")
        if _cards.current() != self._device:
            raise Misuse(f"The communicator belongs to device {self._device}.")
        dtype, blocks, queue = dtype_named(_TYPES[datatype]), [], _work.queue_at(stream)
        source, target = _elements(*sent, dtype, blocks), _elements(*received, dtype, blocks)
        if np.shares_memory(source, target) and received[0] - sent[0] != offset * dtype.itemsize:
            raise Misuse(f"The buffers of {call[0]} overlap, but not as they must to be in place.")

        def finish(parts):
            with np.errstate(all="ignore"):
                target[:] = combine([part.view(dtype) for part in parts])

        call = *call, dtype.name
        operation = Operation(self._open_mesh(), call, source.view(np.uint8), finish)
        groupStart()
        _group.calls.append(functools.partial(queue.launch, operation, blocks))
        groupEnd()


def _elements(ptr, count, dtype, blocks):
    if operator.index(count) < 0:
        raise OverflowError("can't convert negative value to size_t")
    if operator.index(ptr) % dtype.itemsize:
        raise Misuse(f"{ptr:#x} is misaligned for {dtype}.")
    if not count:
        return np.empty(0, dtype)
    block, memory = _blocks.device_span(ptr, count * dtype.itemsize)
    blocks.append(block)
    return memory.view(dtype)


def _reducer(op):
    """NCCL promises no order, so this is not the obvious one."""
    if not 0 <= op < len(_OPS):
        raise NcclError(4, f"invalid reduction {op}")
    return lambda parts: functools.reduce(list(_OPS.values())[op], reversed(parts))
