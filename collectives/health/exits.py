"""The status that a worker is ending with, and a time limit for the exit of a failed one."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

_AFTER_SIGTERM = 128 + signal.SIGTERM
_LIMIT_SECONDS = 10.0

_status = 0
_is_limit_lifted = threading.Event()


class _Exit(SystemExit):
    def __getattribute__(self, name: str) -> Any:
        """The interpreter reads `code`, from no Python frame, only if nothing has caught this."""
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _note(value % 256 if isinstance(value, int) else int(value is not None))
        return value


def _exit(status: object = None, /) -> NoReturn:
    raise _Exit() if status is None else _Exit(status)


def _raised(error: BaseException) -> None:
    is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
    if (trace := error.__traceback__) and trace.tb_frame.f_back is None and not is_interactive:
        _note(1)


def _note(status: int) -> None:
    global _status
    _status = status
    if has_failed():
        threading.Thread(target=_enforce_limit, name="dpt-exit", daemon=True).start()


def _enforce_limit() -> None:
    """Python waits without a limit for other threads and for children, and so would the job."""
    if not _is_limit_lifted.wait(_LIMIT_SECONDS):
        cause = "a thread, a child process or an exit handler has kept it from exiting"
        os.write(2, f"dpt: this worker failed {_LIMIT_SECONDS:g} s ago, but {cause}.\n".encode())
        os._exit(_status)


def at_exit(handler: Callable[[], object]) -> None:
    """As `atexit.register`, but not for a forked child, which inherits exit handlers."""
    pid = os.getpid()
    atexit.register(lambda: os.getpid() == pid and handler())


def on_uncaught(handler: Callable[[BaseException], None]) -> None:
    """Call `handler` with an uncaught exception, before it is printed."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        handler(error)
        report(kind, error, trace)

    sys.excepthook = hook


def watch() -> None:
    sys.exit = _exit
    on_uncaught(_raised)


def lift_limit() -> None:
    """This worker has a reason of its own to wait, even if it has failed."""
    _is_limit_lifted.set()


def status() -> int:
    """As far as it is known: `raise SystemExit` goes unseen."""
    return _status


def has_failed() -> bool:
    """To obey a scheduler's SIGTERM is not to fail."""
    return _status not in (0, _AFTER_SIGTERM)
