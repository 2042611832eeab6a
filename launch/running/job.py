"""A job's main loop: it starts the workers, relays their output, and stops all if one fails."""

import itertools
import math
import resource
import signal
import time
from collections.abc import Collection
from dataclasses import replace

from collectives import environment
from collectives.health.status_page import Stage

from ..control.relay import drain_all, relays_for, say
from ..control.server import ControlServer
from ..mpiexec import LaunchError
from ..planning.job_spec import JobSpec
from ..worker import supervisor
from .recovery import Recovery
from .spawners import Spawner, start_spawner

_POLL_SECONDS = 0.02
_INTERRUPT_SECONDS = 1.0
_LATE_SIGNAL_SECONDS = 0.2
_CLEANUP_SECONDS = supervisor.STOP_SECONDS + 2.0
_FILES_PER_RANK = 12  # its pipes, logs and socket, and their copies for another host
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# How a worker ends when it does as a scheduler's signal says.
_SIGNALLED = [s for number in (signal.SIGTERM, signal.SIGUSR1) for s in (-number, 128 + number)]


def run_job(spec: JobSpec) -> int:
    """Run the job, again if it fails and may be restarted, and return its exit status."""
    signals: list[int] = []
    for number in (*supervisor.FORWARDED, signal.SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: signals.append(number))
    supervisor.adopt_orphans()
    failures, progress = 0, environment.progress_variable(0, 0)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    for restarts in itertools.count():
        _allow_files(most_files + spec.workers * _FILES_PER_RANK)
        attempt = _Attempt(spec, signals)
        status = attempt.run({environment.RESTART_COUNT: str(restarts), **progress})
        progress = attempt.progress() or progress
        is_asked = attempt.is_asked_to_restart or _take_restart_requests(signals)
        if not status or attempt.was_signalled():
            break
        if attempt.has_failed:
            if (failures := failures + 1) > spec.max_restarts:
                break
            say(f"restart {failures} of {spec.max_restarts}")
        else:
            say("restart on SIGUSR2")
        if spec.cluster and (is_asked or spec.cluster.min_workers):
            spec = _on_current_hosts(spec, attempt.lost_hosts, signals)
        if ending := [number for number in signals if number in _ENDING]:
            return 128 + ending[0]
    return status


def _take_restart_requests(signals: list[int]) -> bool:
    count = signals.count(signal.SIGUSR2)
    for _ in range(count):
        signals.remove(signal.SIGUSR2)
    return count > 0


def _on_current_hosts(spec: JobSpec, lost: Collection[str], signals: list[int]) -> JobSpec:
    """A slip in the host file must not end a job, so then it tries the hosts that it had."""
    assert spec.cluster
    try:
        # Rank 0's host may be the only one with the checkpoints.
        hosts = spec.cluster.allocate(spec.hosts[0].name, lost, lambda: bool(_ENDING & {*signals}))
        if spec.backend == "shm" and len(hosts) > 1:
            raise ValueError("the shm backend works within one host.")
    except (LaunchError, ValueError) as error:
        if not _ENDING & {*signals}:
            say(f"keeping the same hosts: {error}")
        return spec
    if hosts != list(spec.hosts):
        say("going on with " + ",".join(f"{host.name}:{host.workers}" for host in hosts))
    return replace(spec, hosts=hosts)


def _allow_files(count: int) -> None:
    """The usual soft limit of 1024 open files would stop a job at one or two hundred ranks."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


class _StallError(LaunchError):
    """A worker has given up on its peers, and waits to be told whether to go on alone."""


class _Attempt:
    def __init__(self, spec: JobSpec, signals: list[int]) -> None:
        self.has_failed = self.is_asked_to_restart = False
        self.lost_hosts: Collection[str] = ()
        self._ending_signal: int | None = None
        """The signal that is bringing the workers to an end."""
        self._is_last = False
        """Whether that is to end the job too."""
        self._recovery: Recovery | None = None
        self._spec = spec
        self._signals = signals
        self._deadline = math.inf
        self._notice_expires = -math.inf
        self._last_signalled = -math.inf
        self._relays = [relays_for(rank, spec.log_folder) for rank in range(spec.workers)]
        self._server = ControlServer(self._relays)

    def run(self, own_variables: dict[str, str]) -> int:
        spec, server = self._spec, self._server
        variables = spec.variables() | own_variables | {supervisor.LAUNCHER: server.address}
        bystanders = supervisor.children()  # such as the `tee` of a shell's process substitution
        spawner = start_spawner(spec, variables)
        failed = fault = None
        try:
            failed, fault = self._outcome(spawner)
        finally:
            self.lost_hosts = spawner.lost_hosts()
            unfinished = [rank for rank in range(spec.workers) if rank not in server.statuses]
            server.close(_CLEANUP_SECONDS)
            spawner.stop(has_succeeded=not unfinished and not any(server.statuses.values()))
            supervisor.end_descendants(spared=bystanders)
            drain_all(self._relays, failed)
        if failed is not None or fault:
            self.has_failed, status = True, 1
            if failed is None:
                say(str(fault))
            else:
                status = _report(spec.name_rank(failed), server.statuses[failed])
            if self._recovery and self._recovery.outcome:
                say(self._recovery.outcome)
            return status
        if unfinished and self._is_saving():
            ranks = ", ".join(map(str, unfinished))
            say(f"the grace period of {spec.grace_seconds:g} s ran out; killed rank {ranks}")
        if not self._is_last and not (unfinished or any(server.statuses.values())):
            return 0  # the script has come to its end, so a restart has no work left
        return 128 + self._ending_signal if self._ending_signal else 0

    def was_signalled(self) -> bool:
        is_pending = any(number != signal.SIGUSR2 for number in self._signals)
        has_notice = time.monotonic() < self._notice_expires and not self.is_asked_to_restart
        return self._is_last or is_pending or has_notice

    def progress(self) -> dict[str, str] | None:
        """What tells the next attempt how far the run had come, if this one knew."""
        reached = [(x.earlier_steps + x.steps, x.folder) for x in self._server.pages if x.folder]
        return environment.progress_variable(*max(reached)[::-1]) if reached else None

    def _outcome(self, spawner: Spawner) -> tuple[int | None, str | None]:
        """The rank that failed, or else any other fault. By then, a survivor may have saved."""
        try:
            failed = self._watch(spawner)
        except LaunchError as error:
            self._recover(is_stalled=isinstance(error, _StallError))
            return None, str(error)
        if failed is not None:
            self._recover(is_stalled=False)
        return failed, None

    def _recover(self, is_stalled: bool) -> None:
        if not self._spec.max_restarts:
            return
        self._recovery = recovery = Recovery(self._spec, self._server, is_stalled)
        while recovery.advance() and time.monotonic() < self._deadline:
            self._server.poll(_POLL_SECONDS)
            self._handle_signals()
        recovery.end()

    def _watch(self, spawner: Spawner) -> int | None:
        """Wait until all workers end, their time runs out, or one fails: then return its rank."""
        statuses = self._server.statuses
        while len(statuses) < self._spec.workers and time.monotonic() < self._deadline:
            self._server.poll(_POLL_SECONDS)
            spawner.check(self._server)
            if not self._ending_signal and any(s in _SIGNALLED for s in statuses.values()):
                time.sleep(_LATE_SIGNAL_SECONDS)  # the same one may be on its way here
            self._handle_signals()
            # Workers that are saving on a signal cannot do so together once one has failed.
            can_recover = any(page.stage == Stage.PREPARED for page in self._server.pages)
            for rank, status in statuses.items():
                if status and status not in _SIGNALLED and can_recover and self._is_saving():
                    return rank
                if status and not self._ending_signal:
                    if status not in _SIGNALLED or time.monotonic() > self._notice_expires:
                        return rank
                    self._is_last = True
                    self._wind_down(signal.SIGUSR1, self._notice_expires - time.monotonic())
            for page in self._server.pages:
                if page.stage == Stage.HALTED:
                    raise _StallError(page.text)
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

    def _is_saving(self) -> bool:
        return self._ending_signal in (signal.SIGTERM, signal.SIGUSR1)

    def _handle_signals(self) -> None:
        while self._signals:
            number, grace = self._signals.pop(0), self._spec.grace_seconds
            if number == signal.SIGUSR2:
                if not self._accepts_restart():
                    continue
                number, self.is_asked_to_restart = signal.SIGTERM, True
            else:
                self._is_last |= number in _ENDING
            if number == signal.SIGUSR1:  # a notice: workers may save and go on
                self._notice_expires = time.monotonic() + grace
            elif number == self._ending_signal:
                continue  # a second one could break into a worker's clean-up
            else:
                self._wind_down(number, grace if number == signal.SIGTERM else _INTERRUPT_SECONDS)
            self._server.forward(number)
            self._last_signalled = time.monotonic()

    def _accepts_restart(self) -> bool:
        try:
            if self._spec.cluster:
                self._spec.cluster.slots()
        except ValueError as error:
            say(f"ignoring SIGUSR2: {error}")
            return False
        return not self._is_last

    def _wind_down(self, number: int, seconds: float) -> None:
        self._ending_signal = number
        self._deadline = min(self._deadline, time.monotonic() + seconds)


def _report(rank: str, status: int) -> int:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    say(f"{rank} {how}")
    return status if status > 0 else 128 - status
