"""The supervisor of one worker: it starts it, passes it signals, reports its end, and cleans up.

It takes commands over a connection to the control server. When that drops, for whatever reason, it
ends the worker and all that the worker started. Under mpiexec the connection also spares the job
mpiexec's own ways: it would mix the ranks' output, give none of them the terminal, and blur which
rank failed and how. This file runs as a script, and imports nothing of the project.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Collection, Sequence
from typing import Any

LAUNCHER = "DPT_LAUNCHER"
"""The variable that holds the launcher's address."""
PROGRAM = "DPT_PROGRAM"
"""The variable that holds the interpreter's `arguments`, as JSON, which mpiexec cannot misread,
for each of the `hosts` its number of workers and their own variables, the `ignored` signals, and
whether the worker `outlives_mpiexec`."""
PAGE = b"page "
"""Begins a message with the bytes of the worker's status page, or with some to write there."""
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
STOP_SECONDS = 0.8

_PAGE_VARIABLE, _PAGE_BYTES = "DPT_STATUS_PAGE", 2048
_REPORT_SECONDS = 0.5
_ORPHAN_SECONDS = 0.7
_ECHO_SECONDS = 0.1
_LINGER_SECONDS = 2.0
_POLL_SECONDS = 0.01
_CLOSE_ON_EXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def connect(address: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.connect("\0" + address)
    return sock


def request_streams(request: dict[str, Any]) -> tuple[socket.socket, list[int]]:
    """A connection to the launcher, and the input, output and error streams that it grants."""
    sock = connect(os.environ[LAUNCHER])
    sock.send(json.dumps(request).encode())
    return sock, socket.recv_fds(sock, 1, 3)[1]


def adopt_orphans() -> None:
    """Descendants whose parents end become children of this process, so that none gets away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> list[Any]:
    """As psutil's processes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    import psutil  # slow to load, and seldom needed

    return psutil.Process().children()


def end_descendants(spared: Collection[Any] = ()) -> None:
    """Ask first: a process such as multiprocessing's resource tracker has memory to give back."""
    deadline, asked = time.monotonic() + _ORPHAN_SECONDS, set()
    while remaining := [child.pid for child in children() if child not in spared]:
        for pid in remaining:
            with contextlib.suppress(PermissionError):  # as under sudo
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    os.kill(pid, signal.SIGTERM)
                    asked.add(pid)
        time.sleep(_POLL_SECONDS)
        ended = [pid for pid in remaining if os.waitpid(pid, os.WNOHANG)[0]]
        if not ended and time.monotonic() > deadline + _LINGER_SECONDS:
            return


class _Worker:
    def __init__(self, program: Sequence[str], streams: list[int]) -> None:
        self.status: int | None = None
        self._received: dict[int, float] = {}
        self._pid = os.fork()
        if self._pid == 0:
            die_with_parent()
            for stream, descriptor in enumerate(streams):
                os.dup2(descriptor, stream)
                os.close(descriptor)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
            os.execv(sys.executable, [sys.executable, *program])
        for descriptor in streams:
            os.close(descriptor)
        while signal.sigtimedwait(FORWARDED, 0):
            pass  # these came before there was a worker to hear them

    def poll(self) -> None:
        while info := signal.sigtimedwait(FORWARDED, 0):
            self._received[info.si_signo] = time.monotonic()
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])

    def forward(self, number: int) -> None:
        """Unless it came here too, as one sent to a whole group does: then the worker has it."""
        if number in FORWARDED:
            time.sleep(_ECHO_SECONDS)
        self.poll()
        if self._received.pop(number, -math.inf) < time.monotonic() - 1:
            self._send(number)
        self._send(signal.SIGCONT)  # its peers cannot save while it is stopped

    def stop(self) -> None:
        self._send(signal.SIGTERM)
        deadline = time.monotonic() + STOP_SECONDS
        while self.status is None:
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                self._send(signal.SIGKILL)
            self.poll()

    def _send(self, number: int) -> None:
        if self.status is None:
            os.kill(self._pid, number)


class _StatusPage:
    """Memory that the worker writes to. Only it and the launcher know what the bytes mean."""

    def __init__(self) -> None:
        self.report_seconds, self._reported = _REPORT_SECONDS, b""
        self._file = ctypes.CDLL(None).memfd_create(b"dpt-status", _CLOSE_ON_EXEC)
        os.posix_fallocate(self._file, 0, _PAGE_BYTES)
        os.environ[_PAGE_VARIABLE] = f"/proc/{os.getpid()}/fd/{self._file}"

    def write(self, data: bytes) -> None:
        """The launcher now waits for the worker's answer."""
        os.pwrite(self._file, data, 0)
        self.report_seconds = _POLL_SECONDS

    def report(self, launcher: socket.socket) -> None:
        if (contents := os.pread(self._file, _PAGE_BYTES, 0).rstrip(b"\0")) != self._reported:
            launcher.send(PAGE + contents)
            self._reported = contents


def _detach() -> None:
    """Go on in a new process, which mpiexec does not kill when it gives up on a lost host."""
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    os.setsid()


def _assign_rank(hosts: Sequence[tuple[int, dict[str, str]]]) -> int:
    """Returns the rank, and sets the variables in which programs written for torchrun seek it."""
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    rank = local_rank = next(int(os.environ[name]) for name in names if name in os.environ)
    for workers, variables in hosts:
        if local_rank < workers:
            ranks = {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": workers}
            os.environ.update(variables | {name: str(value) for name, value in ranks.items()})
            break
        local_rank -= workers
    return rank


def _serve(sock: socket.socket, worker: _Worker, page: _StatusPage) -> None:
    """Until the worker succeeds or the connection drops. A command is a PAGE or a signal."""
    ended, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    is_reported = False
    while True:
        worker.poll()
        page.report(sock)
        if worker.status is not None and not is_reported:
            is_reported = True
            sock.send(b"%d" % worker.status)
            if worker.status == 0:
                return  # after a failure it stays, or mpiexec would kill the other ranks at once
        ready = select.select([sock.fileno(), ended], [], [], page.report_seconds)[0]
        if ended in ready:
            os.read(ended, 4096)
        if sock.fileno() in ready:
            if not (command := sock.recv(_PAGE_BYTES)):
                page.report(sock)
                return
            if command.startswith(PAGE):
                page.write(command.removeprefix(PAGE))
            else:
                worker.forward(int(command))


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    program, launcher = json.loads(os.environ.pop(PROGRAM)), None
    is_under_mpiexec = "DPT_SHM_ADDRESS" not in os.environ
    if is_detached := is_under_mpiexec and program["outlives_mpiexec"]:
        _detach()
    adopt_orphans()
    for number in program["ignored"]:  # as under nohup, which neither ssh nor Open MPI hands down
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):  # the job is over already
        launcher, streams = request_streams({"rank": _assign_rank(program["hosts"])})
    if launcher is None or not streams:
        return
    page = _StatusPage()
    worker = _Worker(program["arguments"], streams)
    with contextlib.suppress(ConnectionError):
        _serve(launcher, worker, page)
    has_succeeded = worker.status == 0
    worker.stop()
    end_descendants()
    launcher.close()
    # Once one supervisor goes, mpiexec kills those that are still cleaning up.
    if is_under_mpiexec and not (has_succeeded or is_detached):
        time.sleep(_LINGER_SECONDS)


if __name__ == "__main__":
    main()
