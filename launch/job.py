"""Runs a job to its end: starts the workers, relays their output, and stops all when one fails."""

import contextlib
import os
import selectors
import signal
import sys
from collections.abc import Sequence

from collectives import environment
from launch import cores
from launch.crews import Crew, LaunchError, MpiCrew, ShmCrew
from launch.relay import Relay, relays_for

__all__ = ["LaunchError", "run_job"]

_POLL_SECONDS = 0.02


def run_job(program: Sequence[str], workers: int, backend: str) -> int:
    """Run `python *program` on each worker, and return the job's exit status."""
    # A matrix product's rounding depends on the thread count.
    threads = 1 if cores.bitwise_shards() else cores.threads_per_worker(workers)
    variables = {
        **{k: v for k, v in os.environ.items() if k not in environment.PLACE_VARIABLES},
        **cores.thread_variables(threads),
        environment.BACKEND: backend,
        "PYTHONUNBUFFERED": "1",
    }
    relays = [relays_for(rank) for rank in range(workers)]
    every_relay = [relay for streams in relays for relay in streams.values()]
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: signals.append(number))

    crew = (MpiCrew if backend == "mpi" else ShmCrew)(program, variables, relays)
    failure = None
    try:
        failure = _watch(crew, every_relay, signals)
    finally:
        crew.stop()
        # The failed rank goes last, so that its traceback is the last thing shown.
        for rank in sorted(range(workers), key=lambda r: failure is not None and r == failure[0]):
            for relay in relays[rank].values():
                relay.drain()
    if signals:
        return 128 + signals[0]
    if failure is None:
        return 0
    return _report(*failure)


def _watch(crew: Crew, relays: list[Relay], signals: list[int]) -> tuple[int, int] | None:
    """Wait until all workers finish, a signal arrives, or one fails: then its rank and status."""
    with selectors.DefaultSelector() as selector:
        for relay in relays:
            selector.register(relay.reader, selectors.EVENT_READ, relay)
        while not signals:
            for key, _ in selector.select(_POLL_SECONDS):
                key.data.pump()
            statuses = crew.statuses()
            for rank, status in statuses.items():
                if status:
                    return rank, status
            for relay in relays:
                relay.release_overdue()
            if len(statuses) == crew.size:
                break
    return None


def _report(rank: int, status: int) -> int:
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    with contextlib.suppress(BrokenPipeError):
        print(f"dpt-launch: rank {rank} {how}", file=sys.stderr)
    return status if status > 0 else 128 - status
