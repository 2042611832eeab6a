"""Learns the status that a worker is ending with, and sees to it that a failed one does end."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

_AFTER_SIGTERM = 128 + signal.SIGTERM
_PARTING_SECONDS = 10.0

_status = 0
_is_spared = threading.Event()


class _Exit(SystemExit):
    def __getattribute__(self, name: str) -> Any:
        """The interpreter reads `code`, from no Python frame, only if nothing has caught this."""
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _note(value % 256 if isinstance(value, int) else int(value is not None))
        return value


def _exit(status: object = None, /) -> NoReturn:
    raise _Exit() if status is None else _Exit(status)


def _raised(
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
    if trace and trace.tb_frame.f_back is None and not is_interactive:
        _note(1)
    report(kind, error, trace)


def _note(status: int) -> None:
    global _status
    _status = status
    if has_failed():
        threading.Thread(target=_cut_short, name="dpt-exit", daemon=True).start()


def _cut_short() -> None:
    """Python waits without a limit for other threads and for children, and so would the job."""
    if not _is_spared.wait(_PARTING_SECONDS):
        cause = "a thread, a child process or an exit handler has kept it from exiting"
        os.write(2, f"dpt: this worker failed {_PARTING_SECONDS:g} s ago, but {cause}.\n".encode())
        os._exit(_status)


def watch() -> None:
    sys.exit = _exit
    sys.excepthook = functools.partial(_raised, sys.excepthook)


def spare() -> None:
    """This worker has a reason of its own to wait, even if it has failed."""
    _is_spared.set()


def status() -> int:
    """As far as it is known: `raise SystemExit` goes unseen."""
    return _status


def has_failed() -> bool:
    """To obey a scheduler's SIGTERM is not to fail."""
    return _status not in (0, _AFTER_SIGTERM)
