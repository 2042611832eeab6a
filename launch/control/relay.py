"""Relays, which carry the workers' output to the launcher's own, a whole line at a time."""

import contextlib
import os
import select
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_LONGEST_LINE = 16 * 2**20
_TRACEBACK = b"Traceback (most recent call last):\n"
_HOLD_SECONDS = 2.0


class Relay:
    """A pipe from one stream of one worker to the same stream of the launcher.

    A traceback is held back briefly: if the worker is failing, it belongs after all other output.
    """

    def __init__(self, stream: int, tag: str, log: Path | None = None) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._stream = stream
        self._tag = tag.encode()
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) if log else None
        self._pending = bytearray()
        self._held_since: float | None = None
        self._has_lost_lines = False

    def pump(self) -> bool:
        """Pass on the complete lines that are waiting. False if nothing was."""
        try:
            data = os.read(self.reader, 2**16)
        except BlockingIOError:
            return False
        self._record(data)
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

    def collect(self) -> bytes:
        """Read all that a worker has left, and return the traceback that is held back, if any."""
        while self.pump():
            pass
        return b"" if self._held_since is None else bytes(self._pending)

    def close(self, is_wanted: bool) -> None:
        if is_wanted:
            self._pass_everything()
        for descriptor in (self.reader, self.writer, self._log):
            if descriptor is not None:
                os.close(descriptor)

    def _record(self, data: bytes) -> None:
        if self._log is None:
            return
        try:
            write_all(self._log, data)
        except OSError as error:  # a full disk should cost the log, not the training
            os.close(self._log)
            self._log = None
            say(f"a file in --log-dir ends here: {error.strerror}")

    def _pass_everything(self) -> None:
        if self._pending and not self._pending.endswith(b"\n"):
            self._pending += b"\n"
        self._pass_lines()

    def _pass_lines(self, before: int | None = None) -> None:
        end = self._pending.rfind(b"\n", 0, before)
        if end < 0:
            return
        lines = self._pending[:end].replace(b"\n", b"\n" + self._tag)
        del self._pending[: end + 1]
        try:
            write_all(self._stream, self._tag + lines + b"\n")
        except OSError as error:  # a full disk, or a terminal that has gone
            if not self._has_lost_lines:
                self._has_lost_lines = True
                say(f"some output is lost: {error.strerror}")


def say(message: str) -> None:
    """The launcher's own words."""
    with contextlib.suppress(OSError):
        write_all(2, os.fsencode(f"dpt-launch: {message}\n"))


def write_all(stream: int, data: bytes) -> bool:
    """False if nothing reads the stream any more."""
    # Training goes on when a reader such as `head` has seen enough. Bytes left in the buffer of
    # sys.stdout would then turn the launcher's status into 120, so this writes directly.
    rest = memoryview(data)
    with contextlib.suppress(BrokenPipeError):
        while rest:
            try:
                rest = rest[os.write(stream, rest) :]
            except BlockingIOError:
                select.select([], [stream], [])
    return not rest


def relays_for(rank: int, log_folder: Path | None) -> dict[int, Relay]:
    """By stream number. Rank 0 writes to a terminal itself, so that bars and prompts work."""
    tag = f"[rank {rank}] " if rank else ""
    log = log_folder / f"rank-{rank}.log" if log_folder else None
    return {n: Relay(n, tag, log) for n in (1, 2) if rank or log or not os.isatty(n)}


def drain_all(streams: Sequence[Mapping[int, Relay]], failed: int | None) -> None:
    """The failed rank goes last, so that its traceback does. One that many share is shown once."""
    ranks = sorted(range(len(streams)), key=lambda rank: rank == failed)
    held = {relay: relay.collect() for rank in ranks for relay in streams[rank].values()}
    last_with = {traceback: relay for relay, traceback in held.items()}
    for relay, traceback in held.items():
        relay.close(is_wanted=not traceback or last_with[traceback] is relay)
