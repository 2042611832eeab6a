"""Carries the workers' output to the launcher's own, a whole line at a time."""

import contextlib
import os
import sys

_LONGEST_LINE = 16 * 2**20


class Relay:
    """A pipe from one stream of one worker to the same stream of the launcher."""

    def __init__(self, stream: int, tag: str) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._target = (sys.stdout if stream == 1 else sys.stderr).buffer
        self._tag = tag.encode()
        self._unfinished = bytearray()

    def pump(self) -> bool:
        """Pass on the complete lines that are waiting. False if nothing was."""
        try:
            data = os.read(self.reader, 2**16)
        except BlockingIOError:
            return False
        complete, newline, rest = data.rpartition(b"\n")
        if newline:
            self._write(self._unfinished + complete)
            self._unfinished.clear()
        self._unfinished += rest
        if len(self._unfinished) > _LONGEST_LINE:
            self._end_line()
        return bool(data)

    def drain(self) -> None:
        while self.pump():
            pass
        self._end_line()

    def _end_line(self) -> None:
        if self._unfinished:
            self._write(self._unfinished)
            self._unfinished.clear()

    def _write(self, lines: bytearray) -> None:
        # Training goes on when a reader such as `head` has seen enough.
        with contextlib.suppress(BrokenPipeError):
            self._target.write(self._tag + lines.replace(b"\n", b"\n" + self._tag) + b"\n")
            self._target.flush()


def relays_for(rank: int) -> dict[int, Relay]:
    """By stream number. Rank 0 writes to a terminal itself, so that bars and prompts work."""
    tag = f"[rank {rank}] " if rank else ""
    return {stream: Relay(stream, tag) for stream in (1, 2) if rank or not os.isatty(stream)}
