"""Carries the workers' output to the launcher's own, a whole line at a time."""

import contextlib
import os
import select
import time

_LONGEST_LINE = 16 * 2**20
_TRACEBACK = b"Traceback (most recent call last):\n"
_HOLD_SECONDS = 2.0


class Relay:
    """A pipe from one stream of one worker to the same stream of the launcher.

    A traceback is held back briefly: if the worker is failing, it belongs after all other output.
    """

    def __init__(self, stream: int, tag: str) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._stream = stream
        self._tag = tag.encode()
        self._pending = bytearray()
        self._held_since: float | None = None

    def pump(self) -> bool:
        """Pass on the complete lines that are waiting. False if nothing was."""
        try:
            data = os.read(self.reader, 2**16)
        except BlockingIOError:
            return False
        self._pending += data
        if self._held_since is None and b"\n" in data:
            start = self._pending.find(_TRACEBACK) if self._stream == 2 else -1
            if start >= 0:
                self._held_since = time.monotonic()
            self._pass_lines(before=start if start >= 0 else None)
        if len(self._pending) > _LONGEST_LINE:
            self._pass_lines()
        if len(self._pending) > _LONGEST_LINE:
            self._pass_everything()
        return bool(data)

    def release_overdue(self) -> None:
        """Pass on a traceback that its worker has survived."""
        if self._held_since is not None and time.monotonic() > self._held_since + _HOLD_SECONDS:
            self._held_since = None
            self._pass_lines()

    def drain(self) -> None:
        while self.pump():
            pass
        self._pass_everything()

    def _pass_everything(self) -> None:
        if self._pending and not self._pending.endswith(b"\n"):
            self._pending += b"\n"
        self._pass_lines()

    def _pass_lines(self, before: int | None = None) -> None:
        end = self._pending.rfind(b"\n", 0, before)
        if end >= 0:
            lines = self._pending[:end].replace(b"\n", b"\n" + self._tag)
            del self._pending[: end + 1]
            _write(self._stream, self._tag + lines + b"\n")


def _write(stream: int, data: bytes) -> None:
    # Training goes on when a reader such as `head` has seen enough. Bytes left in the buffer of
    # sys.stdout would then turn the launcher's status into 120, so this writes directly.
    rest = memoryview(data)
    with contextlib.suppress(BrokenPipeError):
        while rest:
            try:
                rest = rest[os.write(stream, rest) :]
            except BlockingIOError:
                select.select([], [stream], [])


def relays_for(rank: int) -> dict[int, Relay]:
    """By stream number. Rank 0 writes to a terminal itself, so that bars and prompts work."""
    tag = f"[rank {rank}] " if rank else ""
    return {stream: Relay(stream, tag) for stream in (1, 2) if rank or not os.isatty(stream)}
