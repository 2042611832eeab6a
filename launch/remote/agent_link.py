"""The launcher's link to each host's node agent. `agent` describes the frames."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from selectors import EVENT_READ, PollSelector
from typing import Any

from .. import mpiexec
from ..control import server
from ..control.relay import write_all
from ..worker import supervisor
from . import agent
from .frames import Frame, PacedChannel

ADVICE = f"`ssh HOST {sys.executable} -m launch -h` must work with no prompt."

_POLL_SECONDS = 0.05
_SUSPECT_SECONDS = 5.0
_CLOSING_SECONDS = 0.5


@dataclass
class _Client:
    sock: socket.socket
    is_debugger: bool
    streams: list[int] = field(default_factory=list)
    has_room: bool = False
    is_ended: bool = False


class AgentLink:
    def __init__(self, host: str, request: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.host = host
        self.hello: dict[str, Any] | None = None
        self.is_closing = False
        self.fault: str | None = None
        """Why the host is out of reach, once it is."""
        self._address = request.get("address", "")
        self._timeout = agent.host_timeout()
        self._clients: dict[int, _Client] = {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        starter, variables = mpiexec.on_hosts(
            {host: 1}, {**variables, agent.REQUEST: json.dumps(request)}
        )
        self._mpiexec = subprocess.Popen(
            [*starter, sys.executable, "-Pm", "dpt_launch.remote.agent"],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # with no terminal, ssh cannot wait for a password
            preexec_fn=_prepare_mpiexec,
        )
        assert self._mpiexec.stdin and self._mpiexec.stdout
        self._agent = PacedChannel(self._mpiexec.stdout.fileno(), self._mpiexec.stdin.fileno())
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self, deadline: float) -> None:
        """Give mpiexec until `deadline` to remove its files."""
        self._thread.join(_CLOSING_SECONDS)
        assert self._mpiexec.stdin and self._mpiexec.stdout
        self._mpiexec.stdin.close()
        mpiexec.stop(self._mpiexec, max(0, deadline - time.monotonic()))
        self._mpiexec.stdout.close()
        self._log.close()

    def _serve(self) -> None:
        # A launcher in the background must not be stopped for reading its terminal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN, *supervisor.FORWARDED])
        silence = 0.0  # not by the clock, which runs on while the launcher is suspended
        try:
            while not self.is_closing and silence < self._timeout:
                seconds = _POLL_SECONDS / 50 if self._agent.unsent else _POLL_SECONDS
                silence = 0 if self._poll(seconds) else silence + seconds
                self._agent.flush()
            self._fail(f"did not answer for {self._timeout:g} s ({agent.HOST_TIMEOUT})")
        except (EOFError, ValueError):  # a dying mpiexec may write into the middle of a frame
            self._fail("was lost" if self.hello is not None else "could not start dpt")
        finally:
            for number in list(self._clients):
                self._disconnect(number)

    def _fail(self, how: str) -> None:
        if not self.is_closing:
            said = self._agent.noise + os.pread(self._log.fileno(), 4096, 0)
            self.fault = f"host {self.host} {how}\n{said.decode(errors='replace')}".strip()

    def _poll(self, seconds: float) -> bool:
        """Whether the agent was heard from."""
        with PollSelector() as selector:
            selector.register(self._agent.reader, EVENT_READ)
            for number, client in self._clients.items():
                if not client.is_ended:
                    selector.register(client.sock, EVENT_READ, (self._pass_reply, number))
                if client.has_room:
                    selector.register(client.streams[0], EVENT_READ, (self._pass_input, number))
            events = [key.data for key, _ in selector.select(seconds)]
        for action, number in filter(None, events):
            action(number, self._clients[number])
        for frame in self._agent.receive() if None in events else []:
            self._apply(frame)
        return None in events

    def _pass_reply(self, number: int, client: _Client) -> None:
        message, streams = b"", list[int]()
        with contextlib.suppress(ConnectionError):
            message, streams, _, _ = socket.recv_fds(client.sock, server.LONGEST_MESSAGE, 3)
        client.streams += streams
        client.is_ended = not message
        self._agent.send("grant" if streams else "message" if message else "end", number, message)

    def _pass_input(self, number: int, client: _Client) -> None:
        client.has_room, data = False, b""
        with contextlib.suppress(OSError):
            data = os.read(client.streams[0], select.PIPE_BUF)  # which a pipe with room takes whole
        self._agent.send("input", number, data)

    def _apply(self, frame: Frame) -> None:
        kind, number, data = frame
        client = self._clients.get(number)
        if kind == "hello":
            self.hello = json.loads(data)
        elif kind == "heartbeat":
            self._agent.send("heartbeat")
        elif kind == "message":
            self._deliver(number, data)
        elif client is None:
            return
        elif kind == "end":
            self._disconnect(number)
        elif kind in ("out", "err"):
            write_all(client.streams[1 if kind == "out" else 2], data)
        elif client.is_debugger or not os.isatty(client.streams[0]):
            client.has_room = True
        else:  # input is read ahead, and rank 0 would take the keys that are meant for a debugger
            self._agent.send("input", number)

    def _deliver(self, number: int, message: bytes) -> None:
        try:
            if number not in self._clients:
                sock = supervisor.connect(self._address)
                self._clients[number] = _Client(sock, "rank" not in json.loads(message))
            self._clients[number].sock.send(message)
        except ConnectionError:  # the job is over already
            self._agent.send("end", number)

    def _disconnect(self, number: int) -> None:
        client = self._clients.pop(number)
        client.sock.close()
        for stream in client.streams:
            os.close(stream)


@contextlib.contextmanager
def open_links(
    hosts: Iterable[str], request: Mapping[str, Any], variables: Mapping[str, str]
) -> Iterator[list[AgentLink]]:
    links: list[AgentLink] = []
    try:
        links.extend(AgentLink(host, request, variables) for host in hosts)
        yield links
    finally:
        for link in links:
            link.is_closing = True
        deadline = time.monotonic() + _CLOSING_SECONDS
        for link in links:
            link.close(deadline)


def survey(
    hosts: Iterable[str],
    request: Mapping[str, Any],
    suspects: Collection[str],
    is_cancelled: Callable[[], bool],
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """What `agent.survey` finds on each host that answers, and why each other does not."""
    suspects_by = time.monotonic() + _SUSPECT_SECONDS

    def is_awaited(link: AgentLink) -> bool:
        has_time = link.host not in suspects or time.monotonic() < suspects_by
        return has_time and not (link.hello or link.fault)

    with open_links(hosts, request, mpiexec.outside_any_job()) as links:
        while any(map(is_awaited, links)) and not is_cancelled():
            time.sleep(_POLL_SECONDS / 5)
        found = {link.host: link.hello for link in links if link.hello}
        silent = [link for link in links if link.host not in found]
        return found, [link.fault or f"host {link.host} still does not answer" for link in silent]


def _prepare_mpiexec() -> None:
    supervisor.die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.FORWARDED)
