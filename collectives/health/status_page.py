"""The status page: memory that a worker shares with its supervisor, which shows it to the launcher.

It outlives the worker, and costs no system call to read or write. The launcher owns its first two
words, and the worker the rest. A process with no supervisor has a page that nobody sees.
"""

import contextlib
import enum
import mmap
import os
import struct
from typing import NamedTuple

from collectives import environment


class Order(enum.IntEnum):
    """What the launcher wants of a worker."""

    CARRY_ON = 0
    HALT = 1
    """A worker was lost, so stop at the first collective that cannot complete."""
    FINISH = 2
    """Finish the iteration alone, and save."""


class Stage(enum.IntEnum):
    """How far a worker is in a recovery."""

    UNPREPARED = 0
    PREPARED = 1
    HALTED = 2
    UNABLE = 3
    SAVED = 4


class Status(NamedTuple):
    """A page's contents."""

    order: int = Order.CARRY_ON
    rank_0_digest: int = 0
    stage: int = Stage.UNPREPARED
    is_blocked: int = 0
    """Whether the worker is in a long wait for its peers."""
    steps: int = 0
    """How many its process has taken."""
    earlier_steps: int = 0
    """What to add to those, to count from the start of the run."""
    folder: int = 0
    """A checksum of the path of that run's checkpoints, or 0 until it has been restored."""
    digest: int = 0
    """Of the state that the script keeps on this worker, as its last iteration ended."""
    text: str = ""
    """What there is to say about the stage."""

    @classmethod
    def parse(cls, page: bytes) -> "Status":
        words = _WORDS.unpack_from(page.ljust(_WORDS.size, b"\0"))
        return cls._make([*words, page[_WORDS.size :].partition(b"\0")[0].decode(errors="replace")])


ORDER, RANK_0_DIGEST, STAGE, IS_BLOCKED, STEPS, EARLIER_STEPS, FOLDER, DIGEST = range(8)
_WORDS = struct.Struct("8q")


def pack_order(order: Order, rank_0_digest: int = 0) -> bytes:
    """What the supervisor is to write at the start of the page."""
    return struct.pack("2q", order, rank_0_digest)


class StatusPage:
    def __init__(self) -> None:
        self.leave_supervisor()
        address = os.environ.get(environment.STATUS_PAGE, "")
        if address.startswith(f"/proc/{os.getppid()}/"):  # or else it is an ancestor's
            with contextlib.suppress(OSError), open(address, "r+b") as file:
                self._use(memoryview(mmap.mmap(file.fileno(), 0)))
                self.is_supervised = True

    def leave_supervisor(self) -> None:
        self._use(memoryview(bytearray(2 * _WORDS.size)))
        self.is_supervised = False

    def report(self, stage: Stage, text: str = "") -> None:
        encoded = text.encode(errors="replace")[: len(self._text) - 1] + b"\0"
        self._text[: len(encoded)] = encoded
        self.words[STAGE] = stage  # last, so that nobody sees it without its text

    def _use(self, memory: memoryview) -> None:
        self.words, self._text = memory[: _WORDS.size].cast("q"), memory[_WORDS.size :]


page = StatusPage()
os.register_at_fork(after_in_child=page.leave_supervisor)
