"""The control server, to which each rank's supervisor and any open debugger connect."""

import contextlib
import json
import os
import selectors
import socket
import struct
import time
from collections.abc import Mapping, Sequence

from collectives.health.status_page import Status

from ..worker.supervisor import PAGE
from .relay import Relay

LONGEST_MESSAGE = 4096

_CREDENTIALS = struct.Struct("iII")


class ControlServer:
    def __init__(self, streams: Sequence[Mapping[int, Relay]]) -> None:
        self.address = f"dpt-{os.urandom(8).hex()}"
        self.statuses: dict[int, int] = {}
        """The ranks that have ended, earliest first. A negative status is a signal."""
        self.lost: list[int] = []
        """The ranks whose supervisors went without a report."""
        self.pages = [Status()] * len(streams)
        """What each rank's status page held when it was last reported."""
        self._streams = streams
        self._supervisors: dict[int, socket.socket] = {}
        self._debuggers: list[socket.socket] = []
        self._signals: list[int] = []
        self._selector = selectors.DefaultSelector()
        self._listener = listen(self.address)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        for relays in streams:
            for relay in relays.values():
                self._selector.register(relay.reader, selectors.EVENT_READ, relay.pump)

    def poll(self, seconds: float) -> None:
        """Handle the connections, reports and output that are waiting or come in this time."""
        for key, _ in self._selector.select(seconds):
            key.data()

    def forward(self, number: int) -> None:
        """Send a signal to every worker, those yet to start included."""
        self._signals.append(number)
        for rank in self._supervisors:
            self.signal(rank, number)

    def running(self) -> list[int]:
        """The ranks that have started and are within reach, in order, less those that ended."""
        return sorted(self._supervisors.keys() - self.statuses.keys())

    def signal(self, rank: int, number: int) -> None:
        self._command(rank, b"%d" % number)

    def write_page(self, rank: int, data: bytes) -> None:
        self._command(rank, PAGE + data)

    def _command(self, rank: int, command: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self._supervisors[rank].send(command)

    def close(self, seconds: float) -> None:
        """Have the supervisors stop their workers, and wait this long for them to do so."""
        self._drop(self._listener)
        for sock in self._supervisors.values():
            sock.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + seconds
        while self._supervisors and (left := deadline - time.monotonic()) > 0:
            self.poll(left)
        for key in self._selector.get_map().values():
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()

    def _accept(self) -> None:
        if sock := accept(self._listener):
            self._selector.register(sock, selectors.EVENT_READ, lambda: self._identify(sock))

    def _identify(self, sock: socket.socket) -> None:
        request = receive(sock)
        if not request or self._listener.fileno() < 0:
            self._drop(sock)
        elif (rank := json.loads(request).get("rank")) is None:
            self._selector.modify(sock, selectors.EVENT_READ, lambda: self._end_turn(sock))
            self._debuggers.append(sock)
            if len(self._debuggers) == 1:
                _grant(sock, [0, 1, 2])
        else:
            self._selector.modify(sock, selectors.EVENT_READ, lambda: self._read_report(rank))
            self._supervisors[rank] = sock
            relays = self._streams[rank]
            with open(os.devnull) as nothing:
                outputs = [relays[n].writer if n in relays else n for n in (1, 2)]
                _grant(sock, [nothing.fileno() if rank else 0, *outputs], self._signals)

    def _read_report(self, rank: int) -> None:
        report = receive(self._supervisors[rank])
        if report.startswith(PAGE):
            self.pages[rank] = Status.parse(report.removeprefix(PAGE))
        elif report:
            self.statuses.setdefault(rank, int(report))
        else:
            self._drop(self._supervisors.pop(rank))
            if rank not in self.statuses:
                self.lost.append(rank)

    def _end_turn(self, sock: socket.socket) -> None:
        """Debuggers have the terminal one at a time."""
        had_turn = sock is self._debuggers[0]
        self._debuggers.remove(sock)
        self._drop(sock)
        if had_turn and self._debuggers:
            _grant(self._debuggers[0], [0, 1, 2])

    def _drop(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        sock.close()


def listen(address: str) -> socket.socket:
    # An abstract address leaves no file behind, however its process ends.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind("\0" + address)
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """Only from this user: an abstract address has no permissions of its own."""
    sock = listener.accept()[0]
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
        return sock
    sock.close()
    return None


def _grant(sock: socket.socket, streams: list[int], signals: Sequence[int] = ()) -> None:
    with contextlib.suppress(ConnectionError):
        socket.send_fds(sock, [b"."], streams)
        for number in signals:
            sock.send(b"%d" % number)


def receive(sock: socket.socket) -> bytes:
    try:
        return sock.recv(LONGEST_MESSAGE)
    except ConnectionError:
        return b""
