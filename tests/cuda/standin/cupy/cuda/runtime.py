"""CUDA's runtime API, which takes bare addresses."""

import functools
import operator

import numpy as np

from cupy import _blocks, _cards, _work, standin
from cupy._cards import CUDARuntimeError

memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = range(4)
memcpyDefault = 4
streamCaptureModeGlobal, streamCaptureModeThreadLocal, streamCaptureModeRelaxed = range(3)


def driverGetVersion():
    return {"no-driver": 0, "old-driver": 12020}.get(standin.cards(), 13000)


def runtimeGetVersion():
    return 13000


def getDeviceCount():
    return len(_cards.visible())


def getDevice():
    return _cards.current()


def setDevice(device):
    _cards.choose(device)


def getDeviceProperties(device):
    _cards.checked(device)
    return {
        "name": b"Stand-in GPU",
        "major": 9,
        "minor": 0,
        "totalGlobalMem": standin.card_bytes(),
        "multiProcessorCount": 4,
        "maxThreadsPerBlock": 1024,
        "warpSize": 32,
    }


def deviceSynchronize():
    _work.synchronize_all()


def streamSynchronize(stream):
    _work.queue_at(stream).synchronize()


def eventQuery(event):
    return 0 if _work.events[event].done else 600


def memcpyAsync(dst, src, size, kind, stream):
    queue = _work.queue_at(stream)
    if not operator.index(size):
        return
    (into, target), (out_of, source) = _blocks.span(dst, size), _blocks.span(src, size)
    actual = _blocks.is_on_device(into) + 2 * _blocks.is_on_device(out_of)
    if kind not in (actual, memcpyDefault):
        raise CUDARuntimeError(1, f"the copy is of kind {actual}, not {kind}")
    if abs(dst - src) < size:
        raise standin.Misuse("The two sides of a copy overlap.")
    if not (into and out_of):
        queue.outside_capture("a copy with memory that is not pinned")
    if actual in (memcpyHostToDevice, memcpyDeviceToHost) and not queue.capture:
        standin.counts["uploads" if actual == memcpyHostToDevice else "downloads"] += 1
    # Memory that is not pinned is read before the call returns, or written before it returns.
    copy = functools.partial(np.copyto, target, source if out_of else source.copy())
    task = queue.launch(copy, [into, out_of])
    if not into:
        task.wait()


def memsetAsync(ptr, value, size, stream):
    queue = _work.queue_at(stream)
    if operator.index(size):
        block, target = _blocks.device_span(ptr, size)
        queue.launch(functools.partial(target.fill, value & 0xFF), [block])
