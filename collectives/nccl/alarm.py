"""An alarm that ends the process even if no Python code can run in it.

A small process, which runs this file, keeps the time. A timer of the kernel would go on counting
while the job is suspended, and end it as it resumes.
"""

import faulthandler
import math
import mmap
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

_SIGNAL = signal.SIGRTMAX - 4
_STDERR = 2
_TICK_SECONDS = 0.25
_NOW, _DEADLINE = 0, 1  # in seconds that the worker has run; each has one writer
_SHARED_BYTES = 16


class Alarm:
    """A timer whose signal prints each thread's stack, and is then fatal."""

    def __init__(self) -> None:
        faulthandler.register(_SIGNAL, _STDERR, chain=True)
        with open(os.memfd_create("dpt-alarm"), "r+b") as file:
            file.truncate(_SHARED_BYTES)
            self._times = _times_in(shared := file.fileno())
            self.set(math.inf)
            self._timer = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(shared)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[shared],
                start_new_session=True,
            )

    def set(self, seconds: float) -> None:
        """From now, in place of any earlier setting. Infinity turns it off."""
        self._times[_DEADLINE] = self._times[_NOW] + seconds


def _times_in(file: int) -> "memoryview[float]":
    return memoryview(mmap.mmap(file, _SHARED_BYTES)).cast("d")


def _keep_time(worker: int, times: "memoryview[float]") -> None:
    """It counts ticks and reads no clock, since it may be suspended together with the worker."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a scheduler signals all
    # The input ends with the worker, unless a child that it has forked lives on.
    while not select.select([sys.stdin], [], [], _TICK_SECONDS)[0] and os.getppid() == worker:
        if not _is_suspended(worker):
            times[_NOW] += _TICK_SECONDS
        if times[_NOW] > times[_DEADLINE]:
            os.kill(worker, _SIGNAL)
            return


def _is_suspended(process: int) -> bool:
    try:
        state = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError:  # it has just ended
        return False
    return state in (b"T", b"t")


if __name__ == "__main__":
    _keep_time(int(sys.argv[1]), _times_in(int(sys.argv[2])))
