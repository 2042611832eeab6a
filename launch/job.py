"""Runs a job to its end: starts the workers, relays their output, and stops all when one fails."""

import itertools
import math
import resource
import signal
import time

from launch import keeper
from launch.crews import Crew, start_crew
from launch.mpiexec import LaunchError
from launch.plan import Plan
from launch.relay import drain_all, relays_for, say
from launch.switchboard import Switchboard

RESTART_COUNT = "DPT_RESTART_COUNT"

_POLL_SECONDS = 0.02
_INTERRUPT_SECONDS = 1.0
_STRAGGLING_SIGNAL_SECONDS = 0.2
_CLEARING_SECONDS = keeper.STOP_SECONDS + 2.0
_FILES_PER_RANK = 12  # its pipes, logs and line, and their copies for another host
# How a worker ends when it does as a scheduler's signal says.
_OBEDIENT = [s for number in (signal.SIGTERM, signal.SIGUSR1) for s in (-number, 128 + number)]


def run_job(plan: Plan) -> int:
    """Run the job, again if it fails and may be restarted, and return its exit status."""
    signals: list[int] = []
    for number in keeper.PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: signals.append(number))
    keeper.adopt_orphans()
    _allow_files(plan.workers * _FILES_PER_RANK)
    for restarts in itertools.count():
        attempt = _Attempt(plan, signals)
        status = attempt.run(restarts)
        if not status or attempt.was_signalled() or restarts == plan.max_restarts:
            break
        say(f"restart {restarts + 1} of {plan.max_restarts}")
    return status


def _allow_files(more: int) -> None:
    """The usual soft limit of 1024 open files would stop a job at one or two hundred ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + more, hard), hard))


class _Attempt:
    def __init__(self, plan: Plan, signals: list[int]) -> None:
        self._ending_signal: int | None = None
        """The signal that is bringing the job to an end."""
        self._plan = plan
        self._signals = signals
        self._deadline = math.inf
        self._notice_expires = -math.inf
        self._last_signalled = -math.inf
        self._relays = [relays_for(rank, plan.log_folder) for rank in range(plan.workers)]
        self._calls = Switchboard(self._relays)

    def run(self, restarts: int) -> int:
        plan, calls = self._plan, self._calls
        variables = plan.variables() | {
            keeper.LAUNCHER: calls.address,
            RESTART_COUNT: str(restarts),
        }
        bystanders = keeper.children()  # such as the `tee` of a shell's process substitution
        crew = start_crew(plan, variables)
        failed = complaint = None
        try:
            failed = self._watch(crew)
        except LaunchError as error:
            complaint = str(error)
        finally:
            unfinished = [rank for rank in range(plan.workers) if rank not in calls.statuses]
            calls.close(_CLEARING_SECONDS)
            crew.stop(has_succeeded=not unfinished and not any(calls.statuses.values()))
            keeper.end_descendants(spared=bystanders)
            drain_all(self._relays, failed)
        if failed is not None:
            return _report(plan.name_rank(failed), calls.statuses[failed])
        if complaint:
            say(complaint)
            return 1
        if unfinished and self._ending_signal in (signal.SIGTERM, signal.SIGUSR1):
            ranks = ", ".join(map(str, unfinished))
            say(f"the grace period of {plan.grace_seconds:g} s ran out; killed rank {ranks}")
        return 128 + self._ending_signal if self._ending_signal else 0

    def was_signalled(self) -> bool:
        return bool(self._ending_signal or self._signals) or time.monotonic() < self._notice_expires

    def _watch(self, crew: Crew) -> int | None:
        """Wait until all workers end, their time runs out, or one fails: then return its rank."""
        statuses = self._calls.statuses
        while len(statuses) < self._plan.workers and time.monotonic() < self._deadline:
            self._calls.attend(_POLL_SECONDS)
            crew.check(self._calls)
            if not self._ending_signal and any(s in _OBEDIENT for s in statuses.values()):
                time.sleep(_STRAGGLING_SIGNAL_SECONDS)  # the same one may be on its way here
            self._heed_signals()
            for rank, status in statuses.items():
                if status and not self._ending_signal:
                    if status not in _OBEDIENT or time.monotonic() > self._notice_expires:
                        return rank
                    self._wind_down(signal.SIGUSR1, self._notice_expires - time.monotonic())
            # A peer that is about to die of the same signal has no need to complain first.
            if time.monotonic() > self._last_signalled + 2 * _INTERRUPT_SECONDS:
                for rank in statuses:
                    crew.retire(rank)
            for relays in self._relays:
                for relay in relays.values():
                    relay.release_overdue()
        if self._ending_signal in (signal.SIGINT, signal.SIGHUP):
            return None
        return next((rank for rank, s in statuses.items() if s and s not in _OBEDIENT), None)

    def _heed_signals(self) -> None:
        while self._signals:
            number, grace = self._signals.pop(0), self._plan.grace_seconds
            if number == signal.SIGUSR1:  # a notice: workers may save and go on
                self._notice_expires = time.monotonic() + grace
            elif number == self._ending_signal:
                continue  # a second one could break into a worker's clean-up
            else:
                self._wind_down(number, grace if number == signal.SIGTERM else _INTERRUPT_SECONDS)
            self._calls.pass_on(number)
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
