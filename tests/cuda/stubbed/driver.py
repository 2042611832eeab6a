"""The calls of CUDA's driver and runtime, for an H100 that runs no kernel.

What CUDA would refuse is noted in `faults`. A call that is not here fails for want of a driver.
"""

import atexit
import ctypes
import itertools
import math
import mmap
import os
import sys
import traceback

import numpy as np
from cupy_backends.cuda.api import driver, runtime

from tests.cuda.stubbed import capsules

CARD_BYTES = 80 * 2**30

_NO_RESERVE = 0x4000
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
# By CUDA's numbers: a block's threads and shared memory, the warp, processors, major version.
_ATTRIBUTES = {1: 1024, 8: 48 * 1024, 10: 32, 16: 132, 75: 9}

faults = []
_handles = itertools.count(2**40, 64)
_mappings = {}
_capturing = set()
"""The stream that is being captured, and those that have joined it."""
_captured_events = {}
"""For each whose last record was in a capture, whether that is still going on."""


def _fault(what):
    faults.append(f"{what}, at\n{''.join(traceback.format_stack(limit=12)[:-2])}")


def _new_handle(*_):
    return next(_handles)


def _nothing(*_):
    pass


def _allocate(size, flags=0):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _mappings[address] = memory
    return address


def _free(address):
    del _mappings[address]


def _runs_now(stream, what):
    if _capturing and stream not in _capturing:
        _fault(f"{what} went to a stream outside the capture, so a replay would lack it")
    return not _capturing


def _copy(target, source, size, kind, stream=0):
    if _runs_now(stream, "A copy"):
        ctypes.memmove(target, source, size)
    elif kind in (runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost):
        _fault("A copy to or from the host was captured")


def _set(target, byte, size, stream=0):
    if _runs_now(stream, "A memset"):
        ctypes.memset(target, byte, size)


def _launch(function, *arguments):
    grid, block, stream = arguments[:3], arguments[3:6], arguments[7]
    fits = all(0 < size <= most for size, most in zip(grid, _MOST_BLOCKS, strict=True))
    if not fits or not 0 < math.prod(block) <= 1024:
        _fault(f"A kernel was launched on {grid} blocks of {block} threads")
    _runs_now(stream, "A kernel")


def _wait(*_, **__):
    if _capturing:
        _fault("The host waited for the GPU during a capture")


def _record(event, stream):
    _captured_events.pop(event, None)
    if stream in _capturing:
        _captured_events[event] = True


def _wait_for_event(stream, event):
    if _captured_events.get(event):
        _capturing.add(stream)
    elif event in _captured_events or stream in _capturing:
        _fault("A stream waited for an event across the edge of a capture")


def _end_capture(stream):
    _capturing.clear()
    _captured_events.update(dict.fromkeys(_captured_events, False))
    return _new_handle()


_RUNTIME = {
    **dict.fromkeys(["driverGetVersion", "runtimeGetVersion"], lambda: 13000),
    **dict.fromkeys(["setDevice", "_ensure_context", "graphLaunch", "graphUpload"], _nothing),
    **dict.fromkeys(
        ["streamDestroy", "eventDestroy", "graphDestroy", "graphExecDestroy"], _nothing
    ),
    **dict.fromkeys(["streamCreateWithFlags", "streamCreateWithPriority"], _new_handle),
    **dict.fromkeys(["eventCreateWithFlags", "graphInstantiate"], _new_handle),
    **dict.fromkeys(["deviceSynchronize", "streamSynchronize", "eventSynchronize"], _wait),
    **dict.fromkeys(["eventQuery", "streamQuery", "pointerGetMemoryType"], lambda handle: 0),
    **dict.fromkeys(["malloc", "hostAlloc"], _allocate),
    **dict.fromkeys(["free", "freeHost"], _free),
    **dict.fromkeys(["memcpy", "memcpyAsync"], _copy),
    **dict.fromkeys(["memset", "memsetAsync"], _set),
    "getDevice": lambda: 0,
    "deviceGetPCIBusId": lambda device: "0000:00:00.0",
    "getDeviceCount": lambda: 1,
    "getDeviceProperties": lambda device: {"name": b"Stubbed GPU", "warpSize": 32},
    "deviceGetAttribute": lambda attribute, device: _ATTRIBUTES.get(attribute, 0),
    "memGetInfo": lambda: (CARD_BYTES, CARD_BYTES),
    "eventRecord": _record,
    "streamWaitEvent": _wait_for_event,
    "streamBeginCapture": _capturing.add,
    "streamIsCapturing": _capturing.__contains__,
    "streamEndCapture": _end_capture,
}
_DRIVER = {
    **dict.fromkeys(["moduleLoadData", "moduleGetFunction"], _new_handle),
    **dict.fromkeys(["moduleUnload", "funcSetAttribute"], _nothing),
    "ctxGetCurrent": lambda: 1,
    "funcGetAttribute": lambda attribute, function: 1024,
    "launchKernel": _launch,
}


def replace_calls():
    for module, calls in [(runtime, _RUNTIME), (driver, _DRIVER)]:
        for name, call in calls.items():
            capsules.replace(module, name, call)
    atexit.register(_fail_for_faults)


def adapt(cupy):
    """What does not go through those calls."""

    class Clearing(cupy.cuda.MemoryHook):
        """Or a kernel's result would be what the block last held, such as a failed check."""

        def malloc_postprocess(self, mem_ptr, mem_size, **_):
            if mem_ptr and mem_size <= 2**20:
                ctypes.memset(mem_ptr, 0, mem_size)

    compile_module = cupy.cuda.compiler._compile_module_with_cache

    def build(source, options=(), **others):
        """CuPy's own kernels would take minutes, and only those for bfloat16 are in doubt."""
        if "<cupy/carray.cuh>" not in source or "bfloat16" in source:
            return compile_module(source, (*options, "--Ofast-compile=max"), **others)
        (module := cupy.cuda.function.Module()).load(b"")
        return module

    def svd(a, full_matrices=True):
        """In place of cuSOLVER."""
        return tuple(map(cupy.asarray, np.linalg.svd(a.get(), full_matrices)))

    Clearing().__enter__()
    cupy.linalg.svd = svd
    cupy.cuda.compiler._compile_module_with_cache = build
    cupy.get_default_memory_pool().set_limit(CARD_BYTES)
    cupy.cuda.thrust.sort = cupy.cuda.thrust.argsort = _wait  # it has a runtime of its own


def _fail_for_faults():
    if faults:
        print(*faults, sep="\n", file=sys.stderr, flush=True)
        os._exit(1)
