"""The node agent: the control server's proxy on one host, linked to it by its input and output.

Each agent is the only rank of an mpiexec of its own, since mpiexec carries input to rank 0 alone.
Supervisors and debuggers connect to it at the launcher's address, and `agent_link` repeats each
connection on the launcher's host. When its input ends it drops them, and the supervisors clean up.

    frame      to the launcher              to the agent
    hello      what this host has
    heartbeat  the host is still there      the launcher is
    message    what a client sent           what the launcher sent
    grant                                   give the client its three streams
    input      there is room for input      input, or nothing at its end
    out, err   the client's output
    end        the client has disconnected  the launcher has no more to send
"""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from collectives import cores, environment, gpus

from ..control import server
from ..control.relay import write_all
from ..worker import supervisor
from .frames import Channel, Frame

REQUEST = "DPT_AGENT"
"""The variable that holds, as JSON, the arguments of `survey`, or else an `address` to serve."""
HOST_TIMEOUT = "DPT_HOST_TIMEOUT"

_PIPE_BYTES = 2**16
_PATIENCE = 0.6
"""The share of the host timeout after which an agent that needs heartbeats ends."""


def host_timeout() -> float:
    """The seconds that a launcher waits for a sign of life from a host."""
    return environment.seconds_in(HOST_TIMEOUT) or 60.0


def survey(paths: list[str], needs_gpus: bool) -> dict[str, Any]:
    found: dict[str, Any] = {
        "cores": cores.usable_cores(),
        "missing": [path for path in paths if not os.path.exists(path)],
    }
    try:
        return found | {"gpus": gpus.count() if needs_gpus else 0}
    except gpus.GpuError as error:
        return found | {"gpus": 0, "why_no_gpus": str(error)}


@dataclass
class _Client:
    sock: socket.socket
    outputs: dict[int, str] = field(default_factory=dict)
    input: int | None = None
    has_asked: bool = False


class _Agent:
    def __init__(self, launcher: Channel, listeners: list[socket.socket], patience: float) -> None:
        """Unless `patience` is 0, the agent ends once the launcher has been silent that long."""
        self._launcher, self._listeners, self._patience = launcher, listeners, patience
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which also ends a write that is stuck
        self._clients: dict[int, _Client] = {}
        self._accepted = 0
        self._beat_seconds, self._next_beat = host_timeout() / 10, 0.0

    def poll(self) -> None:
        launcher, clients = self._launcher, list(self._clients.items())
        watched: list[Any] = [launcher.reader, *self._listeners]
        watched += [source for _, client in clients for source in (client.sock, *client.outputs)]
        inputs = [c.input for _, c in clients if c.input is not None and not c.has_asked]
        ready, writable, _ = select.select(watched, inputs, [], self._beat_seconds)
        for number, client in clients:
            if client.input in writable:
                client.has_asked = True
                launcher.send("input", number)
            if any(source in ready for source in (client.sock, *client.outputs)):
                self._pass_output(number, client)  # first, so that a traceback precedes its status
            if client.sock in ready:
                self._pass_message(number, client)
        for listener in self._listeners:
            if listener in ready and (sock := server.accept(listener)):
                self._accepted += 1
                self._clients[self._accepted] = _Client(sock)
        for frame in launcher.receive() if launcher.reader in ready else []:
            signal.setitimer(signal.ITIMER_REAL, self._patience)
            if frame.client in self._clients:
                with contextlib.suppress(ConnectionError):
                    _apply(frame, self._clients[frame.client])
        if time.monotonic() > self._next_beat:
            self._next_beat = time.monotonic() + self._beat_seconds
            launcher.send("heartbeat")

    def _pass_output(self, number: int, client: _Client) -> None:
        for pipe, kind in list(client.outputs.items()):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(pipe, _PIPE_BYTES):
                    self._launcher.send(kind, number, data)
                else:
                    os.close(pipe)
                    del client.outputs[pipe]

    def _pass_message(self, number: int, client: _Client) -> None:
        if message := server.receive(client.sock):
            self._launcher.send("message", number, message)
            return
        self._launcher.send("end", number)
        del self._clients[number]
        client.sock.close()
        for pipe in (*client.outputs, client.input):
            if pipe is not None:
                os.close(pipe)


def _apply(frame: Frame, client: _Client) -> None:
    if frame.kind == "message":
        client.sock.send(frame.data)
    elif frame.kind == "end":
        client.sock.shutdown(socket.SHUT_WR)
    elif frame.kind == "grant":
        keyboard, client.input = os.pipe()
        granted = [keyboard]
        for kind in ("out", "err"):
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            client.outputs[reader] = kind
            granted.append(writer)
        socket.send_fds(client.sock, [frame.data], granted)
        for pipe in granted:
            os.close(pipe)
    elif frame.kind == "input" and client.input is not None:
        if frame.data and write_all(client.input, frame.data):
            client.has_asked = False
        else:
            os.close(client.input)
            client.input = None


def _listen(address: str) -> list[socket.socket]:
    try:
        return [server.listen(address)]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return []  # the launcher is on this host, and takes the connections itself


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.FORWARDED)
    request, launcher = json.loads(os.environ[REQUEST]), Channel(0, sys.stdout.fileno())
    if "address" not in request:
        launcher.send("hello", data=json.dumps(survey(**request)).encode())
        return
    patience = _PATIENCE * host_timeout() if request["needs_heartbeats"] else 0
    agent = _Agent(launcher, _listen(request["address"]), patience)
    launcher.send("hello", data=b"{}")
    with contextlib.suppress(EOFError):
        while True:
            agent.poll()


if __name__ == "__main__":
    main()
