"""The debugger of breakpoint() in a worker: pdb on the launcher's terminal, whichever the rank."""

import contextlib
import io
import os
import pdb
import sys
from typing import Any

from .supervisor import request_streams


class _Lines(io.TextIOWrapper):
    buffer: io.FileIO

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        """Never reads ahead, since the next line may be meant for another rank."""
        return self.buffer.readline(size).decode(self.encoding)


class _Debugger(pdb.Pdb):
    def interaction(self, *arguments: Any) -> None:
        """The terminal is given back whenever the program runs, as its peers may have to."""
        sock, (keyboard, screen, errors) = request_streams({})
        os.close(errors)
        with (
            sock,
            _Lines(io.FileIO(keyboard)) as self.stdin,
            open(screen, "w", buffering=1) as self.stdout,
            contextlib.redirect_stdout(self.stdout),
        ):
            super().interaction(*arguments)
        self.stdout = sys.stdout


def set_trace(*, header: str | None = None) -> None:
    debugger = _Debugger(stdout=sys.stdout, nosigint=True)
    debugger.prompt = f"(Pdb) [rank {os.environ['RANK']}] "
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))
