"""Learns the status that this process is ending with, which exit handlers are not told."""

import signal
import sys
from typing import Any, NoReturn

AFTER_SIGTERM = 128 + signal.SIGTERM

_status = 0


class _Exit(SystemExit):
    def __getattribute__(self, name: str) -> Any:
        """The interpreter reads `code`, from no Python frame, only if nothing has caught this."""
        global _status
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _status = value % 256 if isinstance(value, int) else int(value is not None)
        return value


def _exit(status: object = None, /) -> NoReturn:
    raise _Exit() if status is None else _Exit(status)


def watch() -> None:
    sys.exit = _exit


def status() -> int:
    """As far as it is known: `raise SystemExit` goes unseen."""
    return _status
