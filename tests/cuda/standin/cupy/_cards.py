"""The cards that this process sees, and CUDA's errors."""

import functools
import itertools
import os
import threading

from cupy import standin

_STATUSES = {
    1: "cudaErrorInvalidValue",
    35: "cudaErrorInsufficientDriver",
    100: "cudaErrorNoDevice",
    101: "cudaErrorInvalidDevice",
    400: "cudaErrorInvalidResourceHandle",
    401: "cudaErrorIllegalState",
    700: "cudaErrorIllegalAddress",
    900: "cudaErrorStreamCaptureUnsupported",
    901: "cudaErrorStreamCaptureInvalidated",
    902: "cudaErrorStreamCaptureMerge",
    903: "cudaErrorStreamCaptureUnmatched",
    904: "cudaErrorStreamCaptureUnjoined",
    905: "cudaErrorStreamCaptureIsolation",
    906: "cudaErrorStreamCaptureImplicit",
    907: "cudaErrorCapturedEvent",
}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, _reason=""):
        super().__init__(f"{_STATUSES[status]}: {_reason}")
        self.status = status


class CUDADriverError(RuntimeError):
    def __init__(self, status, _reason=""):
        super().__init__(f"CUDA error {status}: {_reason}")
        self.status = status


class _Thread(threading.local):
    device = 0  # in every new thread, whatever its parent chose


_thread = _Thread()


@functools.cache
def _start():
    """The driver reads its variables once, and serves only the process that started it."""
    if not standin.cards().isdigit():
        raise CUDARuntimeError(35, "CUDA driver version is insufficient for CUDA runtime version")
    names = [str(card) for card in range(int(standin.cards()))]
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = list(itertools.takewhile(names.__contains__, map(str.strip, chosen.split(","))))
    if not names:
        raise CUDARuntimeError(100, "no CUDA-capable device is detected")
    return os.getpid(), names


def visible():
    pid, names = _start()
    if pid != os.getpid():
        raise standin.Misuse("CUDA cannot be used in a child forked after CUDA was started.")
    return names


def checked(device):
    if not 0 <= device < len(visible()):
        raise CUDARuntimeError(101, "invalid device ordinal")
    return device


def current():
    return checked(_thread.device)


def choose(device):
    _thread.device = checked(device)
