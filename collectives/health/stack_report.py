"""Stack reports: the source line that a worker's main thread is at."""

import ctypes
import faulthandler
import functools
import os
import re
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from collectives.segment import Segment

DumpTarget = tuple[int, int, str]
"""A process, its thread that takes the signal, and the address at which its stacks then appear."""

_DUMP_SIGNAL = signal.SIGRTMAX - 3
_DUMP_SECONDS = 0.3
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PACKAGES = Path(__file__).parents[2]


def process_state(pid: int) -> str:
    """The letter that `ps` shows. It is Z for any process that has ended."""
    try:
        return chr(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][0])
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def own_line() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(frame) if frame else ()
    return _users_line([(f.f_code.co_filename, line, f.f_code.co_name) for f, line in stack])


def dump_target(thread: threading.Thread) -> DumpTarget:
    """The signal goes to `thread`, so that it interrupts none of the program's system calls."""
    return os.getpid(), thread.native_id or 0, _dumps(os.getpid()).address


@functools.cache
def _dumps(pid: int) -> Segment:
    segment = Segment(0)
    faulthandler.register(_DUMP_SIGNAL, os.open(segment.address, os.O_WRONLY | os.O_APPEND))
    return segment


def line_of(target: DumpTarget) -> str | None:
    """For a process of this host that cannot answer, as when C code holds its interpreter lock.

    Only for such a one: it is not safe to read stacks while Python code changes them.
    """
    pid, thread, address = target
    try:
        if process_state(pid) in "Tt":
            return "has been stopped by a signal or a debugger"
        with open(address, errors="replace") as dumps:
            dumps.seek(0, os.SEEK_END)
            ctypes.CDLL(None).tgkill(pid, thread, _DUMP_SIGNAL)
            time.sleep(_DUMP_SECONDS)
            main_thread = dumps.read().rpartition("(most recent call first):")[2]
    except OSError:
        return None
    frames = [(file, int(line), name) for file, line, name in _FRAME.findall(main_thread)]
    return _users_line(frames) if frames else None


def _users_line(frames: Sequence[tuple[str, int, str]]) -> str:
    """The innermost frame that is not a library's, from frames that are listed innermost first."""
    libraries = (
        "<frozen",
        *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
        *(f"{_PACKAGES / name}{os.sep}" for name in ("collectives", "launch", "dpt")),
    )
    for file, line, name in sorted(frames, key=lambda frame: frame[0].startswith(libraries)):
        return f"is at {file}:{line}, in {name}"
    return "is exiting"
