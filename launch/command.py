"""The command line of dpt-launch."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from collectives import environment, gpus
from collectives.environment import BACKEND, BACKENDS
from launch import cores
from launch.check import DEFAULT_STEPS, run_check
from launch.doctor import run_doctor
from launch.job import LaunchError, run_job
from launch.plan import DEFAULT_GRACE_SECONDS, Plan

_DEVICES = ("auto", "cpu", "gpu")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpt-launch",
        usage="%(prog)s [-n N] [options] (script | -m module) [args]",
        description="Run a Python program on several workers, which share this machine's cores.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        dest="n",
        metavar="N",
        help="number of workers (default: one per GPU; on the CPU, CPU_NUM or one per core)",
    )
    parser.add_argument(
        "--device",
        metavar="D",
        choices=_DEVICES,
        help="cpu, gpu, or auto for the GPUs if there are any (default: DPT_DEVICE, or cpu)",
    )
    parser.add_argument(
        "--backend",
        metavar="B",
        choices=BACKENDS,
        help="how workers exchange arrays: shm, mpi or nccl (default: shm, or nccl on GPUs)",
    )
    parser.add_argument(
        "--timeout",
        metavar="S",
        help="end the job if a worker waits S seconds for another (default: DPT_TIMEOUT, or never)",
    )
    parser.add_argument(
        "--grace-period",
        metavar="S",
        default=f"{DEFAULT_GRACE_SECONDS:g}",
        help="seconds that workers have to save and exit after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        metavar="N",
        type=int,
        default=0,
        help="start a failed job again, up to N times",
    )
    parser.add_argument(
        "--log-dir", "--log_dir", metavar="DIR", type=Path, help="also append to DIR/rank-R.log"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and start nothing")
    parser.add_argument(
        "--doctor", action="store_true", help="report what is installed, and try each backend"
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


def _gpu_count(device: str) -> int:
    if device == "cpu":
        return 0
    try:
        return gpus.count()
    except gpus.GpuError as error:
        if device == "auto":
            return 0
        raise ValueError(str(error)) from error


def _worker_count(requested: str | None, cards: int) -> int:
    shards = cores.bitwise_shards()
    if requested is not None:
        workers: int | None = cores.parse_worker_count(requested, "-n")
    else:
        workers = None if cards else cores.cpu_num()
    if workers is None:
        return min(cards or cores.usable_cores(), shards or cores.MOST_WORKERS)
    if shards and workers > shards:
        raise ValueError(
            f"bitwise mode with {shards} shards allows at most {shards} workers, not {workers}. "
            f"Lower -n, or raise --bitwise-shards ({cores.BITWISE_SHARDS})."
        )
    if cards and workers > cards and not environment.may_share_gpu():
        raise ValueError(
            f"{workers} workers need a GPU each, but the number visible is {cards}. "
            f"Pass -n {cards}, or list more in CUDA_VISIBLE_DEVICES."
        )
    return workers


def _program(options: argparse.Namespace) -> list[str]:
    if options.module:
        return ["-m", *options.module, *options.script]
    program = options.script[options.script[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script, or a module after -m")
    if not os.path.exists(program[0]):
        raise ValueError(f"there is no script {program[0]!r}")
    return program


def _one_of(choices: Sequence[str], value: str, origin: str) -> str:
    if value not in choices:
        raise ValueError(f"{origin} must be one of {', '.join(choices)}, not {value!r}.")
    return value


def _plan(options: argparse.Namespace) -> Plan:
    """Settings that workers read for themselves go into the environment."""
    program = _program(options)
    if options.check_steps is not None and not options.check:
        raise ValueError("--check-steps needs --check")
    if options.check_steps is not None and options.check_steps < 1:
        raise ValueError(f"--check-steps must be at least 1, not {options.check_steps}")
    if options.max_restarts < 0:
        raise ValueError(f"--max-restarts must be at least 0, not {options.max_restarts}")
    if options.bitwise_shards is not None:
        shards = cores.parse_worker_count(options.bitwise_shards, "--bitwise-shards")
        os.environ[cores.BITWISE_SHARDS] = str(shards)
    if options.timeout is not None:
        seconds = environment.parse_seconds(options.timeout, "--timeout")
        os.environ[environment.TIMEOUT] = str(seconds)
    environment.timeout(), environment.stall_warning()  # refused once, and not by every worker

    device = options.device or _one_of(_DEVICES, environment.requested_device(), environment.DEVICE)
    cards = _gpu_count(device)
    backend = options.backend or environment.requested_backend() or ("nccl" if cards else "shm")
    if _one_of(BACKENDS, backend, BACKEND) == "nccl" and not cards:
        raise ValueError("the nccl backend needs GPUs. Pass --device gpu, or another backend.")
    return Plan(
        program,
        _worker_count(options.n, cards),
        backend,
        cards,
        environment.parse_seconds(options.grace_period, "--grace-period"),
        options.max_restarts,
        options.log_dir,
    )


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.doctor:
        sys.exit(run_doctor())
    try:
        plan = _plan(options)
    except ValueError as error:
        parser.error(str(error))
    if options.dry_run:
        print(plan.describe())
        sys.exit(0)
    try:
        if plan.log_folder:
            plan.log_folder.mkdir(parents=True, exist_ok=True)
        if options.check:
            sys.exit(run_check(plan, options.check_steps or DEFAULT_STEPS))
        sys.exit(run_job(plan))
    except (LaunchError, OSError) as error:
        sys.exit(f"dpt-launch: {error}")
