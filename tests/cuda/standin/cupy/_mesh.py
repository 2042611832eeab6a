"""Carries the stand-in NCCL's operations between processes, one operation at a time."""

import collections
import contextlib
import socket
import threading
import time
from multiprocessing.connection import Client, Listener

from cupy import _work
from cupy.standin import Misuse

_GOODBYE = "destroy()"


class Operation:
    """Sends `source`, and hands `finish` what every rank sent."""

    def __init__(self, mesh, call, source, finish):
        self.call, self.source, self.finish = call, source, finish
        self._mesh, self.on_submit = mesh, mesh.submit

    def __call__(self):
        return self._mesh.attempt(self)


class Mesh:
    def __init__(self, name, rank, size, greeting):
        self._rank, self._links, self.greetings = rank, {}, {rank: greeting}
        with Listener(f"\0{name}-{rank}", backlog=size) as listener:
            for peer in range(size - 1):
                link = _connect(f"\0{name}-{peer}") if peer < rank else listener.accept()
                link.send((rank, greeting))
                other, self.greetings[other] = link.recv()
                self._links[other] = link
        self._inboxes = {peer: collections.deque() for peer in self._links}
        self._tasks, self._sent, self._news = collections.deque(), None, threading.Event()
        self._gone, self.is_closed = set(), False
        for peer in self._links:
            threading.Thread(target=self._receive, args=[peer], daemon=True).start()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, task):
        """NCCL runs one communicator's operations in the order of the calls, on any streams."""
        if self._tasks:
            task.after.append(self._tasks[-1])
        self._tasks.append(task)
        self._news.set()

    def attempt(self, operation):
        if self.is_closed:
            self._tasks.popleft()
            return None
        if self._sent is None:
            self._sent = operation.call, operation.source.copy()
            self._send(self._sent)
        if not all(self._inboxes.values()):
            return _work.BLOCKED
        messages = {peer: inbox.popleft() for peer, inbox in self._inboxes.items()}
        messages[self._rank], self._sent = self._sent, None
        self._tasks.popleft()
        calls, parts = zip(*(messages[rank] for rank in sorted(messages)), strict=True)
        if len(set(calls)) > 1:
            raise Misuse(f"NCCL would hang or corrupt data, as the ranks called: {calls}")
        return operation.finish(parts)

    def is_deserted(self):
        with _work.lock:
            return self._tasks and any(not self._inboxes[peer] for peer in list(self._gone))

    def destroy(self):
        """Waits for its own work, and for every peer to do the same or to end."""
        for task in list(self._tasks):
            task.wait()
        self._send(_GOODBYE)
        while len(self._gone) < len(self._links):
            time.sleep(0.001)
        self.abort()

    def abort(self):
        self.is_closed = True
        for link in self._links.values():
            with socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
                end.shutdown(socket.SHUT_RDWR)

    def _send(self, message):
        for link in self._links.values():
            with contextlib.suppress(ConnectionError):
                link.send(message)

    def _receive(self, peer):
        with contextlib.suppress(EOFError, OSError):
            while (message := self._links[peer].recv()) != _GOODBYE:
                self._inboxes[peer].append(message)
                self._news.set()
        self._gone.add(peer)

    def _serve(self):
        """A peer that waits for an operation makes it run here too."""
        while self._news.wait():
            self._news.clear()
            with _work.lock:
                while self._tasks and any(self._inboxes.values()) and self._tasks[0].advance():
                    pass


def _connect(address):
    while True:
        try:
            return Client(address)
        except ConnectionRefusedError:
            time.sleep(0.002)
