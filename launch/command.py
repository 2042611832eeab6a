"""The command line of dpt-launch."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from collectives.environment import BACKEND, BACKENDS, requested_backend
from launch import cores
from launch.check import DEFAULT_STEPS, run_check
from launch.job import LaunchError, run_job


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpt-launch",
        usage="%(prog)s [-n N] [options] (script | -m module) [args]",
        description="Run a Python program on several workers, which share this machine's cores.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", metavar="N", help="number of workers (default: CPU_NUM, or one per core)"
    )
    parser.add_argument(
        "--backend",
        metavar="B",
        choices=BACKENDS,
        default=requested_backend() or "shm",
        help="how workers exchange arrays: shm or mpi (default: %(default)s)",
    )
    parser.add_argument(
        "--bitwise-shards",
        metavar="K",
        help="cut each batch into K shards, for the same bits on any number of workers up to K",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="do not train: compare the first steps on N workers with one eager worker's",
    )
    parser.add_argument(
        "--check-steps",
        metavar="S",
        type=int,
        help=f"how many steps --check compares (default: {DEFAULT_STEPS})",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _worker_count(requested: str | None) -> int:
    shards = cores.bitwise_shards()
    workers = cores.cpu_num() if requested is None else cores.parse_worker_count(requested, "-n")
    if workers is None:
        return min(cores.usable_cores(), shards or cores.MOST_WORKERS)
    if shards and workers > shards:
        raise ValueError(
            f"bitwise mode with {shards} shards allows at most {shards} workers, not {workers}. "
            f"Lower -n, or raise --bitwise-shards ({cores.BITWISE_SHARDS})."
        )
    return workers


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.backend not in BACKENDS:  # argparse does not check a default
        parser.error(f"{BACKEND} must be one of {', '.join(BACKENDS)}, not {options.backend!r}.")
    if options.module:
        program = ["-m", *options.module, *options.script]
    else:
        program = options.script[options.script[:1] == ["--"] :]
        if not program:
            parser.error("name a script, or a module after -m")
        if not os.path.exists(program[0]):
            parser.error(f"there is no script {program[0]!r}")
    if options.check_steps is not None and not options.check:
        parser.error("--check-steps needs --check")
    if options.check_steps is not None and options.check_steps < 1:
        parser.error(f"--check-steps must be at least 1, not {options.check_steps}")
    try:
        if options.bitwise_shards is not None:
            shards = cores.parse_worker_count(options.bitwise_shards, "--bitwise-shards")
            os.environ[cores.BITWISE_SHARDS] = str(shards)
        workers = _worker_count(options.n)
    except ValueError as error:
        parser.error(str(error))
    try:
        if options.check:
            steps = options.check_steps or DEFAULT_STEPS
            sys.exit(run_check(program, workers, options.backend, steps))
        sys.exit(run_job(program, workers, options.backend))
    except (LaunchError, OSError) as error:
        sys.exit(f"dpt-launch: {error}")
