"""Messages as marked lines of text, which pass through mpiexec among whatever else it prints."""

import base64
import fcntl
import os
import termios
from typing import NamedTuple

from launch.relay import write_all

_MARK = b"dpt-frame "
_SPOONFUL = 4000


class Frame(NamedTuple):
    kind: str
    line: int
    """Which of a host's callers it concerns."""
    data: bytes


class Channel:
    def __init__(self, reader: int, writer: int) -> None:
        self.reader, self._writer = reader, writer
        self.noise = b""
        """The last of what came between the frames, such as the complaints of ssh."""
        self._pending = b""

    def send(self, kind: str, line: int = 0, data: bytes = b"") -> None:
        frame = b"%s%s %d %s\n" % (_MARK, kind.encode(), line, base64.b64encode(data))
        self._write(frame)

    def receive(self) -> list[Frame]:
        """Reads once. Raises EOFError when the other end has gone."""
        if not (data := os.read(self.reader, 2**18)):
            raise EOFError
        *texts, self._pending = (self._pending + data).split(b"\n")
        frames = []
        for text in texts:
            noise, mark, frame = text.partition(_MARK)
            if mark:
                kind, line, content = frame.split(b" ")
                frames.append(Frame(kind.decode(), int(line), base64.b64decode(content)))
            else:
                self.noise = (self.noise + noise + b"\n")[-4096:]
        return frames

    def _write(self, text: bytes) -> None:
        write_all(self._writer, text)


class PacedChannel(Channel):
    """For mpiexec's input. Open MPI 5 loses what it reads for another host in pieces over 4 KiB.

    Sending never blocks, so the two ends cannot wait for each other.
    """

    unsent = b""

    def flush(self) -> None:
        """Write one more piece, if the last has been read."""
        if self.unsent and not any(fcntl.ioctl(self._writer, termios.FIONREAD, bytes(4))):
            write_all(self._writer, self.unsent[:_SPOONFUL])
            self.unsent = self.unsent[_SPOONFUL:]

    def _write(self, text: bytes) -> None:
        self.unsent += text
        self.flush()
