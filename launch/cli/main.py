"""Does what the command line of dpt-launch asks for."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..mpiexec import LaunchError
from ..running.job import run_job
from .check import DEFAULT_STEPS, run_check
from .doctor import run_doctor
from .options import build_parser, job_spec


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.version:
        from importlib import metadata  # slow to import

        print("dpt-launch", metadata.version("dpt-toolkit"))
        sys.exit(0)
    if options.doctor:
        sys.exit(run_doctor())
    try:
        spec = job_spec(options)
    except ValueError as error:
        parser.error(str(error))
    except LaunchError as error:
        sys.exit(f"dpt-launch: {error}")
    except KeyboardInterrupt:  # while a host is awaited
        sys.exit(128 + signal.SIGINT)
    if options.dry_run:
        print(spec.describe())
        sys.exit(0)
    try:
        if spec.log_folder:
            spec.log_folder.mkdir(parents=True, exist_ok=True)
        if options.check:
            sys.exit(run_check(spec, options.check_steps or DEFAULT_STEPS))
        sys.exit(run_job(spec))
    except (LaunchError, OSError) as error:
        sys.exit(f"dpt-launch: {error}")
