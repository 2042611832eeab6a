"""Stands in for the launcher on one host, and reaches it through its own input and output.

Each deputy is the only rank of an mpiexec of its own, since mpiexec carries input to rank 0 alone.
Keepers and debuggers call it at the launcher's address, and `trunks` repeats each call on the
launcher's host. When its input ends it drops their lines, and the keepers clear up.

    frame     to the launcher              to the deputy
    hello     what this host has
    beat      the host is still there
    say       what a caller sent           what the launcher sent
    grant                                  give the caller its three streams
    input     there is room for input      input, or nothing at its end
    out, err  the caller's output
    end       the caller has hung up       the launcher has no more to say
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

from collectives import environment, gpus
from launch import cores, keeper, switchboard
from launch.frames import Channel, Frame
from launch.relay import write_all

REQUEST = "DPT_DEPUTY"
"""The variable that holds, as JSON, the arguments of `survey`, or else an `address` to serve."""

_PIPE_BYTES = 2**16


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
class _Caller:
    line: socket.socket
    outputs: dict[int, str] = field(default_factory=dict)
    input: int | None = None
    has_asked: bool = False


class _Deputy:
    def __init__(self, launcher: Channel, listeners: list[socket.socket]) -> None:
        self._launcher, self._listeners = launcher, listeners
        self._callers: dict[int, _Caller] = {}
        self._calls = 0
        self._beat_seconds, self._next_beat = environment.host_timeout() / 10, 0.0

    def attend(self) -> None:
        launcher, callers = self._launcher, list(self._callers.items())
        watched: list[Any] = [launcher.reader, *self._listeners]
        watched += [source for _, caller in callers for source in (caller.line, *caller.outputs)]
        hungry = [c.input for _, c in callers if c.input is not None and not c.has_asked]
        ready, roomy, _ = select.select(watched, hungry, [], self._beat_seconds)
        for number, caller in callers:
            if caller.input in roomy:
                caller.has_asked = True
                launcher.send("input", number)
            if any(source in ready for source in (caller.line, *caller.outputs)):
                self._pass_output(number, caller)  # first, so that a traceback precedes its status
            if caller.line in ready:
                self._hear(number, caller)
        for listener in self._listeners:
            if listener in ready and (line := switchboard.accept(listener)):
                self._calls += 1
                self._callers[self._calls] = _Caller(line)
        for frame in launcher.receive() if launcher.reader in ready else []:
            if frame.line in self._callers:
                with contextlib.suppress(ConnectionError):
                    _obey(frame, self._callers[frame.line])
        if time.monotonic() > self._next_beat:
            self._next_beat = time.monotonic() + self._beat_seconds
            launcher.send("beat")

    def _pass_output(self, number: int, caller: _Caller) -> None:
        for pipe, kind in list(caller.outputs.items()):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(pipe, _PIPE_BYTES):
                    self._launcher.send(kind, number, data)
                else:
                    os.close(pipe)
                    del caller.outputs[pipe]

    def _hear(self, number: int, caller: _Caller) -> None:
        if message := switchboard.receive(caller.line):
            self._launcher.send("say", number, message)
            return
        self._launcher.send("end", number)
        del self._callers[number]
        caller.line.close()
        for pipe in (*caller.outputs, caller.input):
            if pipe is not None:
                os.close(pipe)


def _obey(frame: Frame, caller: _Caller) -> None:
    if frame.kind == "say":
        caller.line.send(frame.data)
    elif frame.kind == "end":
        caller.line.shutdown(socket.SHUT_WR)
    elif frame.kind == "grant":
        keyboard, caller.input = os.pipe()
        granted = [keyboard]
        for kind in ("out", "err"):
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            caller.outputs[reader] = kind
            granted.append(writer)
        socket.send_fds(caller.line, [frame.data], granted)
        for pipe in granted:
            os.close(pipe)
    elif frame.kind == "input" and caller.input is not None:
        if frame.data and write_all(caller.input, frame.data):
            caller.has_asked = False
        else:
            os.close(caller.input)
            caller.input = None


def _listen(address: str) -> list[socket.socket]:
    try:
        return [switchboard.listen(address)]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return []  # the launcher is on this host, and takes the calls itself


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.PASSED_ON)
    request, launcher = json.loads(os.environ[REQUEST]), Channel(0, sys.stdout.fileno())
    if "address" not in request:
        launcher.send("hello", data=json.dumps(survey(**request)).encode())
        return
    deputy = _Deputy(launcher, _listen(request["address"]))
    launcher.send("hello", data=b"{}")
    with contextlib.suppress(EOFError):
        while True:
            deputy.attend()


if __name__ == "__main__":
    main()
