"""The launcher's end of the connection to each host's deputy, which describes the frames."""

import contextlib
import json
import os
import select
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from collectives import environment
from launch import deputy, keeper, mpiexec, switchboard
from launch.frames import Frame, PacedChannel
from launch.mpiexec import LaunchError
from launch.relay import write_all

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 0.5


@dataclass
class _Call:
    line: socket.socket
    is_debugger: bool
    streams: list[int] = field(default_factory=list)
    has_room: bool = False
    is_dismissed: bool = False


class Trunk:
    def __init__(self, host: str, request: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.host = host
        self.greeting: dict[str, Any] | None = None
        self.fault: str | None = None
        """Why the host is out of reach, once it is."""
        self._address = request.get("address", "")
        self._patience = environment.host_timeout()
        self._calls: dict[int, _Call] = {}
        self._is_closing = False
        self._chatter = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        starter, variables = mpiexec.on_hosts(
            {host: 1}, {**variables, deputy.REQUEST: json.dumps(request)}
        )
        self._mpiexec = subprocess.Popen(
            [*starter, sys.executable, "-Pm", deputy.__name__],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._chatter,
            start_new_session=True,  # with no terminal, ssh cannot wait for a password
            preexec_fn=_prepare_mpiexec,
        )
        assert self._mpiexec.stdin and self._mpiexec.stdout
        self._deputy = PacedChannel(self._mpiexec.stdout.fileno(), self._mpiexec.stdin.fileno())
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        self._is_closing = True

    def close(self, deadline: float) -> None:
        """Give mpiexec until `deadline` to remove its files."""
        self._thread.join(_PARTING_SECONDS)
        assert self._mpiexec.stdin and self._mpiexec.stdout
        self._mpiexec.stdin.close()
        mpiexec.stop(self._mpiexec, max(0, deadline - time.monotonic()))
        self._mpiexec.stdout.close()
        self._chatter.close()

    def _serve(self) -> None:
        # A launcher in the background must not be stopped for reading its terminal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN, *keeper.PASSED_ON])
        silence = 0.0  # not by the clock, which runs on while the launcher is suspended
        try:
            while not self._is_closing and silence < self._patience:
                seconds = _POLL_SECONDS / 50 if self._deputy.unsent else _POLL_SECONDS
                silence = 0 if self._attend(seconds) else silence + seconds
                self._deputy.flush()
            self._fail(f"did not answer for {self._patience:g} s ({environment.HOST_TIMEOUT})")
        except (EOFError, ValueError):  # a dying mpiexec may write into the middle of a frame
            self._fail("was lost" if self.greeting is not None else "could not start dpt")
        finally:
            for number in list(self._calls):
                self._hang_up(number)

    def _fail(self, how: str) -> None:
        if not self._is_closing:
            said = self._deputy.noise + os.pread(self._chatter.fileno(), 4096, 0)
            self.fault = f"host {self.host} {how}\n{said.decode(errors='replace')}".strip()

    def _attend(self, seconds: float) -> bool:
        """Whether the deputy was heard from."""
        with selectors.PollSelector() as selector:
            selector.register(self._deputy.reader, selectors.EVENT_READ)
            for number, call in self._calls.items():
                if not call.is_dismissed:
                    selector.register(call.line, selectors.EVENT_READ, (self._hear, number))
                if call.has_room:
                    selector.register(call.streams[0], selectors.EVENT_READ, (self._feed, number))
            events = [key.data for key, _ in selector.select(seconds)]
        for action, number in filter(None, events):
            action(number, self._calls[number])
        for frame in self._deputy.receive() if None in events else []:
            self._repeat(frame)
        return None in events

    def _hear(self, number: int, call: _Call) -> None:
        message, streams = b"", list[int]()
        with contextlib.suppress(ConnectionError):
            message, streams, _, _ = socket.recv_fds(call.line, switchboard.LONGEST_MESSAGE, 3)
        call.streams += streams
        call.is_dismissed = not message
        self._deputy.send("grant" if streams else "say" if message else "end", number, message)

    def _feed(self, number: int, call: _Call) -> None:
        call.has_room, data = False, b""
        with contextlib.suppress(OSError):
            data = os.read(call.streams[0], select.PIPE_BUF)  # which a pipe with room takes whole
        self._deputy.send("input", number, data)

    def _repeat(self, frame: Frame) -> None:
        kind, number, data = frame
        call = self._calls.get(number)
        if kind == "hello":
            self.greeting = json.loads(data)
        elif kind == "say":
            self._say(number, data)
        elif call is None:
            return
        elif kind == "end":
            self._hang_up(number)
        elif kind in ("out", "err"):
            write_all(call.streams[1 if kind == "out" else 2], data)
        elif call.is_debugger or not os.isatty(call.streams[0]):
            call.has_room = True
        else:  # input is read ahead, and rank 0 would take the keys that are meant for a debugger
            self._deputy.send("input", number)

    def _say(self, number: int, message: bytes) -> None:
        try:
            if number not in self._calls:
                line = keeper.dial(self._address)
                self._calls[number] = _Call(line, "rank" not in json.loads(message))
            self._calls[number].line.send(message)
        except ConnectionError:  # the job is over already
            self._deputy.send("end", number)

    def _hang_up(self, number: int) -> None:
        call = self._calls.pop(number)
        call.line.close()
        for stream in call.streams:
            os.close(stream)


@contextlib.contextmanager
def open_trunks(
    hosts: Iterable[str], request: Mapping[str, Any], variables: Mapping[str, str]
) -> Iterator[list[Trunk]]:
    trunks: list[Trunk] = []
    try:
        trunks.extend(Trunk(host, request, variables) for host in hosts)
        yield trunks
    finally:
        for trunk in trunks:
            trunk.dismiss()
        deadline = time.monotonic() + _PARTING_SECONDS
        for trunk in trunks:
            trunk.close(deadline)


def survey(hosts: Iterable[str], **request: Any) -> dict[str, dict[str, Any]]:
    """What `deputy.survey` finds on each host."""
    with open_trunks(hosts, request, mpiexec.outside_any_job()) as trunks:
        while not all(trunk.greeting or trunk.fault for trunk in trunks):
            time.sleep(_POLL_SECONDS / 5)
        if faults := [trunk.fault or "" for trunk in trunks if not trunk.greeting]:
            advice = f"`ssh HOST {sys.executable} -m launch -h` must work with no prompt."
            raise LaunchError("\n".join([*faults, advice]))
        return {trunk.host: trunk.greeting or {} for trunk in trunks}


def _prepare_mpiexec() -> None:
    keeper.die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.PASSED_ON)
