"""An alarm that ends the process even if no Python code can run."""

import ctypes
import faulthandler
import math
import os
import signal
import struct
import time

_SIGNAL = signal.SIGRTMAX - 4
_STDERR = 2
_SIGEVENT = struct.Struct("Pii48x")  # a value, the signal, and SIGEV_SIGNAL, which is 0
_ITIMERSPEC = struct.Struct("4l")  # the interval and the first expiry, in seconds and nanoseconds


class Alarm:
    """A timer of the kernel. Its signal prints each thread's stack, and is then fatal.

    Python's own alarms are single, and belong to the user.
    """

    def __init__(self) -> None:
        self._library, self._timer = ctypes.PyDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
        faulthandler.register(_SIGNAL, _STDERR, chain=True)
        event = _SIGEVENT.pack(0, _SIGNAL, 0)
        if self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(code := ctypes.get_errno(), os.strerror(code), "timer_create")

    def set(self, seconds: float) -> None:
        """From now, in place of any earlier setting. Zero turns it off."""
        expiry = _ITIMERSPEC.pack(0, 0, min(math.ceil(seconds), 2**31 - 1), 0)
        self._library.timer_settime(self._timer, 0, expiry, None)
