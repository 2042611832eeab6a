"""A job's main loop: it starts the workers, relays their output, and stops all if one fails."""

import itertools
import math
import resource
import signal
import time

from ..control.relay import drain_all, relays_for, say
from ..control.server import ControlServer
from ..mpiexec import LaunchError
from ..planning.job_spec import JobSpec
from ..worker import supervisor
from .spawners import Spawner, start_spawner

RESTART_COUNT = "DPT_RESTART_COUNT"

_POLL_SECONDS = 0.02
_INTERRUPT_SECONDS = 1.0
_LATE_SIGNAL_SECONDS = 0.2
_CLEANUP_SECONDS = supervisor.STOP_SECONDS + 2.0
_FILES_PER_RANK = 12  # its pipes, logs and socket, and their copies for another host
# How a worker ends when it does as a scheduler's signal says.
_SIGNALLED = [s for number in (signal.SIGTERM, signal.SIGUSR1) for s in (-number, 128 + number)]


def run_job(spec: JobSpec) -> int:
    """Run the job, again if it fails and may be restarted, and return its exit status."""
    signals: list[int] = []
    for number in supervisor.FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: signals.append(number))
    supervisor.adopt_orphans()
    _allow_files(spec.workers * _FILES_PER_RANK)
    for restarts in itertools.count():
        attempt = _Attempt(spec, signals)
        status = attempt.run(restarts)
        if not status or attempt.was_signalled() or restarts == spec.max_restarts:
            break
        say(f"restart {restarts + 1} of {spec.max_restarts}")
    return status


def _allow_files(more: int) -> None:
    """The usual soft limit of 1024 open files would stop a job at one or two hundred ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + more, hard), hard))


class _Attempt:
    def __init__(self, spec: JobSpec, signals: list[int]) -> None:
        self._ending_signal: int | None = None
        """The signal that is bringing the job to an end."""
        self._spec = spec
        self._signals = signals
        self._deadline = math.inf
        self._notice_expires = -math.inf
        self._last_signalled = -math.inf
        self._relays = [relays_for(rank, spec.log_folder) for rank in range(spec.workers)]
        self._server = ControlServer(self._relays)

    def run(self, restarts: int) -> int:
        spec, server = self._spec, self._server
        variables = spec.variables() | {
            supervisor.LAUNCHER: server.address,
            RESTART_COUNT: str(restarts),
        }
        bystanders = supervisor.children()  # such as the `tee` of a shell's process substitution
        spawner = start_spawner(spec, variables)
        failed = fault = None
        try:
            failed = self._watch(spawner)
        except LaunchError as error:
            fault = str(error)
        finally:
            unfinished = [rank for rank in range(spec.workers) if rank not in server.statuses]
            server.close(_CLEANUP_SECONDS)
            spawner.stop(has_succeeded=not unfinished and not any(server.statuses.values()))
            supervisor.end_descendants(spared=bystanders)
            drain_all(self._relays, failed)
        if failed is not None:
            return _report(spec.name_rank(failed), server.statuses[failed])
        if fault:
            say(fault)
            return 1
        if unfinished and self._ending_signal in (signal.SIGTERM, signal.SIGUSR1):
            ranks = ", ".join(map(str, unfinished))
            say(f"the grace period of {spec.grace_seconds:g} s ran out; killed rank {ranks}")
        return 128 + self._ending_signal if self._ending_signal else 0

    def was_signalled(self) -> bool:
        return bool(self._ending_signal or self._signals) or time.monotonic() < self._notice_expires

    def _watch(self, spawner: Spawner) -> int | None:
        """Wait until all workers end, their time runs out, or one fails: then return its rank."""
        statuses = self._server.statuses
        while len(statuses) < self._spec.workers and time.monotonic() < self._deadline:
            self._server.poll(_POLL_SECONDS)
            spawner.check(self._server)
            if not self._ending_signal and any(s in _SIGNALLED for s in statuses.values()):
                time.sleep(_LATE_SIGNAL_SECONDS)  # the same one may be on its way here
            self._handle_signals()
            for rank, status in statuses.items():
                if status and not self._ending_signal:
                    if status not in _SIGNALLED or time.monotonic() > self._notice_expires:
                        return rank
                    self._wind_down(signal.SIGUSR1, self._notice_expires - time.monotonic())
            # A peer that is about to die of the same signal has no need to complain first.
            if time.monotonic() > self._last_signalled + 2 * _INTERRUPT_SECONDS:
                for rank in statuses:
                    spawner.retire(rank)
            for relays in self._relays:
                for relay in relays.values():
                    relay.release_overdue()
        if self._ending_signal in (signal.SIGINT, signal.SIGHUP):
            return None
        return next((rank for rank, s in statuses.items() if s and s not in _SIGNALLED), None)

    def _handle_signals(self) -> None:
        while self._signals:
            number, grace = self._signals.pop(0), self._spec.grace_seconds
            if number == signal.SIGUSR1:  # a notice: workers may save and go on
                self._notice_expires = time.monotonic() + grace
            elif number == self._ending_signal:
                continue  # a second one could break into a worker's clean-up
            else:
                self._wind_down(number, grace if number == signal.SIGTERM else _INTERRUPT_SECONDS)
            self._server.forward(number)
            self._last_signalled = time.monotonic()

    def _wind_down(self, number: int, seconds: float) -> None:
        self._ending_signal = number
        self._deadline = min(self._deadline, time.monotonic() + seconds)


def _report(rank: str, status: int) -> int:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    say(f"{rank} {how}")
    return status if status > 0 else 128 - status
