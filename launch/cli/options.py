"""The options of dpt-launch, and the job spec that they ask for."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from collectives import cores, environment
from collectives.environment import BACKEND, BACKENDS

from ..planning import allocation
from ..planning.cluster import Cluster
from ..planning.job_spec import JobSpec
from ..remote import agent
from .check import DEFAULT_STEPS

_DEVICES = ("auto", "cpu", "gpu")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpt-launch",
        usage="%(prog)s [-n N] [options] (script | -m module) [args]",
        description="Run a Python program on several workers, on this machine or on several.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        dest="n",
        metavar="N",
        help="workers on each host: a number, or cpu, gpu or auto for one per core, GPU or device "
        "(default: the host's slots, or one per GPU; on the CPU, CPU_NUM or one per core)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", metavar="A:4,B:4", help="run on these hosts, through mpiexec")
    where.add_argument("--hostfile", metavar="FILE", type=Path, help="the same, one host a line")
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
        help="shm, mpi or nccl (default: shm on one host, mpi on several, nccl on GPUs)",
    )
    parser.add_argument(
        "--timeout",
        metavar="S",
        help="end the job if a worker waits S seconds for another (default: DPT_TIMEOUT, or never)",
    )
    parser.add_argument(
        "--grace-period",
        metavar="S",
        default="30",
        help="seconds that workers have to save and exit after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--max-restarts",
        "--max_restarts",
        metavar="N",
        type=int,
        default=os.environ.get(environment.MAX_RESTARTS, "").strip() or 0,
        help="start a failed job again, up to N times (default: DPT_MAX_RESTARTS, or 0)",
    )
    parser.add_argument(
        "--min-workers",
        metavar="M",
        help="leave out hosts that do not answer, as long as the others have M workers",
    )
    parser.add_argument(
        "--log-dir", "--log_dir", metavar="DIR", type=Path, help="also append to DIR/rank-R.log"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the job, and start nothing")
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
        "--check-nan",
        action="store_true",
        help="stop at a step that gives a NaN, and name the op that first produced it",
    )
    parser.add_argument(
        "--profile",
        metavar="FILE",
        type=Path,
        help="write a timeline for Perfetto, and print where a step's time goes",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _cluster(options: argparse.Namespace, device: str, paths: Sequence[str]) -> Cluster | None:
    source, least = options.hostfile or options.hosts, options.min_workers
    if source is None:
        if least is not None:
            raise ValueError("--min-workers needs --hosts or --hostfile")
        return None
    least = None if least is None else cores.parse_worker_count(least, "--min-workers")
    return Cluster(source, options.n, device, [os.getcwd(), *paths], least)


def _program(options: argparse.Namespace) -> list[str]:
    if options.module:
        return ["-m", *options.module, *options.script]
    program = options.script[options.script[:1] == ["--"] :]
    if not program:
        raise ValueError("name a script, or a module after -m")
    if re.fullmatch(r"python[\d.]*", Path(program[0]).name) and not os.path.isdir(program[0]):
        raise ValueError(f"leave out {program[0]!r}: the workers run on {sys.executable}")
    if program[0].endswith(".ipynb"):
        raise ValueError("a notebook is not a script; in it, set CPU_NUM or use spawn")
    if not os.path.exists(program[0]):
        raise ValueError(f"there is no script {program[0]!r}")
    return program


def _require_one_of(choices: Sequence[str], value: str | None, origin: str) -> None:
    if value and value not in choices:
        raise ValueError(f"{origin} must be one of {', '.join(choices)}, not {value!r}.")


def job_spec(options: argparse.Namespace) -> JobSpec:
    """Settings that workers read for themselves go into the environment."""
    if options.n == "p":  # and its number has been taken for the script
        raise ValueError("there is no -np; pass -n, which counts the workers on each host")
    allocation.number_in(options.n)  # first, since `-n train.py` leaves no script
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
    if options.check_nan:
        os.environ[environment.CHECK_NAN] = "1"
    if options.profile is not None:
        if options.profile.is_dir() or not os.access(options.profile.parent, os.W_OK | os.X_OK):
            raise ValueError(f"--profile needs a file in a writable folder, not {options.profile}")
        os.environ[environment.PROFILE] = str(options.profile.absolute())
    # Bad values are refused once, and not by every worker.
    environment.timeout(), environment.stall_warning(), agent.host_timeout()
    grace_seconds = environment.parse_seconds(options.grace_period, "--grace-period")

    device = options.device or ("gpu" if options.n == "gpu" else environment.requested_device())
    cluster = _cluster(options, device, [] if options.module else program[:1])
    slots = cluster.slots() if cluster else {}
    backend = options.backend or environment.requested_backend()
    _require_one_of(BACKENDS, backend, BACKEND)
    if backend == "shm" and len(slots) > 1:
        raise ValueError("the shm backend works within one host. Pass --backend mpi.")
    if slots and options.check:
        raise ValueError("--check runs on this machine. Leave out the hosts, and pass -n.")
    _require_one_of(_DEVICES, device, environment.DEVICE)
    hosts = cluster.allocate() if cluster else allocation.allocate_here(options.n, device)
    if backend == "nccl" and not hosts[0].gpus:
        raise ValueError("the nccl backend needs GPUs. Pass --device gpu, or another backend.")
    return JobSpec(
        program,
        hosts,
        backend or ("nccl" if hosts[0].gpus else "mpi" if slots else "shm"),
        cluster,
        grace_seconds,
        options.max_restarts,
        options.log_dir,
    )
