"""Frames: messages as marked lines of text, which pass through mpiexec among its own output."""

import base64
import fcntl
import os
import termios
from typing import NamedTuple

from ..control.relay import write_all

_MARK = b"dpt-frame "
_PIECE_BYTES = 4000


class Frame(NamedTuple):
    kind: str
    client: int
    """The number of the node agent's client that it concerns."""
    data: bytes


class Channel:
    def __init__(self, reader: int, writer: int) -> None:
        self.reader, self._writer = reader, writer
        self.noise = b""
        """The last of what came between the frames, such as the complaints of ssh."""
        self._pending = b""

    def send(self, kind: str, client: int = 0, data: bytes = b"") -> None:
        self._write(b"%s%s %d %s\n" % (_MARK, kind.encode(), client, base64.b64encode(data)))

    def receive(self) -> list[Frame]:
        """Reads once. Raises EOFError when the other end has gone."""
        if not (data := os.read(self.reader, 2**18)):
            raise EOFError
        *texts, self._pending = (self._pending + data).split(b"\n")
        frames = []
        for text in texts:
            noise, mark, frame = text.partition(_MARK)
            if mark:
                kind, client, content = frame.split(b" ")
                frames.append(Frame(kind.decode(), int(client), base64.b64decode(content)))
            else:
                self.noise = (self.noise + noise + b"\n")[-4096:]
        return frames

    def _write(self, text: bytes) -> None:
        write_all(self._writer, text)


class PacedChannel(Channel):
    """A channel into mpiexec. Sending never blocks, so the two ends cannot wait for each other.

    Open MPI 5 loses what it reads for another host in pieces over 4 KiB.
    """

    unsent = b""

    def flush(self) -> None:
        """Write one more piece, if the last has been read."""
        if self.unsent and not any(fcntl.ioctl(self._writer, termios.FIONREAD, bytes(4))):
            write_all(self._writer, self.unsent[:_PIECE_BYTES])
            self.unsent = self.unsent[_PIECE_BYTES:]

    def _write(self, text: bytes) -> None:
        self.unsent += text
        self.flush()
