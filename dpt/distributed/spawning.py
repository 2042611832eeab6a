"""Runs a function on several workers, through the launcher."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, TypeVar

from collectives import CollectiveError, cores, environment

T = TypeVar("T")

TASK = "task"


def spawn(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = -1,
    *,
    backend: str | None = None,
    device: str | None = None,
) -> list[T]:
    """Call `func(*args)` on `nprocs` new workers, and return their results in rank order.

    If one raises, the others are stopped and its exception is raised here. The function may be
    defined in a script or a notebook; it is sent with the globals that it uses. With `nprocs=-1`,
    and for `backend` and `device`, the defaults are those of dpt-launch.
    """
    import cloudpickle

    if environment.membership() is not None:
        raise RuntimeError(
            "This process is already a worker of a job, so it cannot spawn one. Call the function "
            "itself, or start the script with plain `python`."
        )
    if not callable(func):
        raise TypeError(
            f"spawn takes a function, not {type(func).__name__}. Write spawn(train, args=[5]), "
            "and not spawn(train(5))."
        )
    if isinstance(args, str) or not isinstance(args, Iterable):
        raise TypeError(
            f"args must list the function's arguments, as in [{args!r}]. The number of workers "
            "is nprocs."
        )
    count = None if nprocs == -1 else cores.parse_worker_count(str(nprocs), "nprocs")
    chosen = {"nproc-per-node": count, "backend": backend, "device": device}
    options = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
    with tempfile.TemporaryDirectory(prefix="dpt-spawn-") as name:
        folder = Path(name)
        (folder / TASK).write_bytes(cloudpickle.dumps((func, tuple(args))))
        status = _launch([*options, "-m", "dpt.distributed.spawned", name, str(os.getpid())])
        if status:
            raise _failure(folder, status)
        paths = sorted(folder.glob("result-*"), key=lambda path: int(path.name.split("-")[1]))
        return [pickle.loads(path.read_bytes()) for path in paths]


def _launch(arguments: list[str]) -> int:
    """Its output goes to `sys.stdout` and `sys.stderr`, which a notebook has replaced."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "dpt_launch.__main__", *arguments],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as launcher:
        pairs = (launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)
        relays = [threading.Thread(target=_relay, args=pair, daemon=True) for pair in pairs]
        try:
            for relay in relays:
                relay.start()
            return launcher.wait()
        finally:
            launcher.send_signal(signal.SIGINT)  # if it still runs, this wait was interrupted
            launcher.wait()
            for relay in relays:
                relay.join()


def _relay(source: IO[str], target: IO[str]) -> None:
    for line in source:
        print(line, end="", file=target, flush=True)


def _failure(folder: Path, status: int) -> BaseException:
    """The first exception that is not just a complaint about another worker's absence."""
    paths = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
    errors = [pickle.loads(path.read_bytes()) for path in paths]
    errors.sort(key=lambda error: isinstance(error, CollectiveError))
    unexplained = RuntimeError(f"The spawned job ended with status {status}; its output says why.")
    return errors[0] if errors else unexplained
