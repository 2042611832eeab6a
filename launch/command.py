"""The command line of dpt-launch."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from collectives.environment import BACKEND, BACKENDS, requested_backend
from launch import cores
from launch.job import LaunchError, run_job


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpt-launch",
        usage="%(prog)s [-n N] [--backend B] (script | -m module) [args]",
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
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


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
    try:
        if options.n is None:
            workers = cores.cpu_num() or cores.usable_cores()
        else:
            workers = cores.parse_worker_count(options.n, "-n")
    except ValueError as error:
        parser.error(str(error))
    try:
        sys.exit(run_job(program, workers, options.backend))
    except (LaunchError, OSError) as error:
        sys.exit(f"dpt-launch: {error}")
