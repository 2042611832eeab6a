"""The launcher's end of its lines: one to each rank's keeper, and one to any open debugger."""

import contextlib
import json
import os
import selectors
import socket
import struct
import time
from collections.abc import Mapping, Sequence

from launch.relay import Relay

Streams = Sequence[Mapping[int, Relay]]

LONGEST_MESSAGE = 4096

_CREDENTIALS = struct.Struct("iII")


class Switchboard:
    def __init__(self, streams: Streams) -> None:
        self.address = f"dpt-{os.urandom(8).hex()}"
        self.statuses: dict[int, int] = {}
        """The ranks that have ended, earliest first. A negative status is a signal."""
        self.lost: list[int] = []
        """The ranks whose keepers went without a word."""
        self._streams = streams
        self._keepers: dict[int, socket.socket] = {}
        self._debuggers: list[socket.socket] = []
        self._signals: list[int] = []
        self._selector = selectors.DefaultSelector()
        self._listener = listen(self.address)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        for relays in streams:
            for relay in relays.values():
                self._selector.register(relay.reader, selectors.EVENT_READ, relay.pump)

    def attend(self, seconds: float) -> None:
        """Deal with the calls, reports and output that are waiting, or that come in this time."""
        for key, _ in self._selector.select(seconds):
            key.data()

    def pass_on(self, number: int) -> None:
        """Send a signal to every worker, those yet to start included."""
        self._signals.append(number)
        for line in self._keepers.values():
            with contextlib.suppress(ConnectionError):
                line.send(b"%d" % number)

    def close(self, seconds: float) -> None:
        """Have the keepers stop their workers, and wait this long for them to do so."""
        self._drop(self._listener)
        for line in self._keepers.values():
            line.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + seconds
        while self._keepers and (left := deadline - time.monotonic()) > 0:
            self.attend(left)
        for key in self._selector.get_map().values():
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()

    def _accept(self) -> None:
        if line := accept(self._listener):
            self._selector.register(line, selectors.EVENT_READ, lambda: self._greet(line))

    def _greet(self, line: socket.socket) -> None:
        request = receive(line)
        if not request or self._listener.fileno() < 0:
            self._drop(line)
        elif (rank := json.loads(request).get("rank")) is None:
            self._selector.modify(line, selectors.EVENT_READ, lambda: self._end_turn(line))
            self._debuggers.append(line)
            if len(self._debuggers) == 1:
                _grant(line, [0, 1, 2])
        else:
            self._selector.modify(line, selectors.EVENT_READ, lambda: self._hear(rank))
            self._keepers[rank] = line
            relays = self._streams[rank]
            with open(os.devnull) as nothing:
                outputs = [relays[n].writer if n in relays else n for n in (1, 2)]
                _grant(line, [nothing.fileno() if rank else 0, *outputs], self._signals)

    def _hear(self, rank: int) -> None:
        if report := receive(self._keepers[rank]):
            self.statuses[rank] = int(report)
            return
        self._drop(self._keepers.pop(rank))
        if rank not in self.statuses:
            self.lost.append(rank)

    def _end_turn(self, line: socket.socket) -> None:
        """Debuggers have the terminal one at a time."""
        had_turn = line is self._debuggers[0]
        self._debuggers.remove(line)
        self._drop(line)
        if had_turn and self._debuggers:
            _grant(self._debuggers[0], [0, 1, 2])

    def _drop(self, line: socket.socket) -> None:
        self._selector.unregister(line)
        line.close()


def listen(address: str) -> socket.socket:
    # An abstract address leaves no file behind, however its process ends.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("\0" + address)
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """Only from this user: an abstract address has no permissions of its own."""
    line = listener.accept()[0]
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
        return line
    line.close()
    return None


def _grant(line: socket.socket, streams: list[int], signals: Sequence[int] = ()) -> None:
    with contextlib.suppress(ConnectionError):
        socket.send_fds(line, [b"."], streams)
        for number in signals:
            line.send(b"%d" % number)


def receive(line: socket.socket) -> bytes:
    try:
        return line.recv(LONGEST_MESSAGE)
    except ConnectionError:
        return b""
