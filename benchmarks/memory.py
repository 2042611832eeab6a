"""Measures the memory of whole jobs, as the proportional set size (PSS) of all their processes.

    python benchmarks/memory.py [NAME ...]

PSS divides a shared page among the processes that map it, so it adds up to what the job takes.
To add a measurement, write a `@case` in systems/memory_job.py and a `@report` here. Linux only.
"""

import argparse
import contextlib
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

JOB = Path(__file__).resolve().parent / "systems/memory_job.py"
SAMPLE_SECONDS = 0.05
REPORTS: dict[str, Callable[[], None]] = {}


class Megabytes(NamedTuple):
    settled: float
    """When the case calls `settled`, as after its last step."""
    peak: float
    """The largest sample until then."""


def measure(*case: object, workers: int = 2, way: str = "shm", **variables: str) -> Megabytes:
    """Run a case in a fresh job. `way` is a backend of dpt-launch, or "CPU_NUM"."""
    launcher = ["-m", "launch", "-n", str(workers), "--backend", way]
    if way == "CPU_NUM":
        launcher, variables = [], variables | {way: str(workers)}
    return measure_command([sys.executable, *launcher, str(JOB), *map(str, case)], **variables)


def measure_command(command: list[str], **variables: str) -> Megabytes:
    """It prints a line once it has settled, and then waits for one."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe) as job:
        peak = 0.0
        while not select.select([job.stdout], [], [], SAMPLE_SECONDS)[0]:
            peak = max(peak, pss(job.pid))
        settled = pss(job.pid)
        job.communicate(b"\n")
    if job.returncode:
        sys.exit(f"the job ended with status {job.returncode}")
    return Megabytes(settled, max(peak, settled))


def pss(pid: int) -> float:
    """In MB, of a process and all its descendants."""
    root = psutil.Process(pid)
    return total_pss([root, *root.children(recursive=True)])


def total_pss(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):  # it has just ended
            total += process.memory_full_info().pss
    return total / 1e6


def table(title: str, rows: dict[str, Megabytes]) -> None:
    print(f"\n| {title} | Settled MB | Peak MB |\n| --- | ---: | ---: |")
    for name, (settled, peak) in rows.items():
        print(f"| {name} | {settled:,.0f} | {peak:,.0f} |", flush=True)


def report(function: Callable[[], None]) -> None:
    REPORTS[function.__name__] = function


@report
def workers() -> None:
    rows = {f"{n} workers": measure("deep", workers=n) for n in (2, 4, 16)}
    rows["4 workers of CPU_NUM"] = measure("deep", workers=4, way="CPU_NUM")
    rows["16 workers, built under LazyGuard"] = measure("deep", "lazy", workers=16)
    rows["4 workers that share nothing"] = measure("deep", workers=4, DPT_SHARE_FROM_MB="inf")
    table("16 layers of 2,000 x 2,000 under Adam", rows)


@report
def lengths() -> None:
    cases = {"The longest alone": "longest", "200 lengths, shortest first": "all"}
    table("200 padded batches", {name: measure("lengths", x) for name, x in cases.items()})


@report
def micro_batches() -> None:
    rows = {f"micro_batches={k}": measure("micro_batches", k) for k in (1, 8)}
    table("A batch of 32,768", rows)


def saving(depth: int, *strategy: str, workers: int = 1) -> None:
    with tempfile.TemporaryDirectory() as folder:
        actions = {"Training": "train", "Saving": "save", "Resuming, then saving": "resume"}
        rows = {
            name: measure("checkpoints", depth, folder, action, *strategy, workers=workers)
            for name, action in actions.items()
        }
    table(", ".join([f"{depth}M parameters under Adam", f"{workers} workers", *strategy]), rows)


@report
def checkpoints() -> None:
    saving(30)
    saving(30, workers=2)
    saving(30, "Reduce", workers=4)


@report
def large_checkpoints() -> None:
    saving(300, workers=2)


@report
def fine_tune() -> None:
    """With PEER_PYTHON naming a Python that has torch and transformers, beside PyTorch."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = {"dpt with recompute": measure("fine_tune", name, "recompute")}
    rows["dpt"] = measure("fine_tune", name, "plain")
    if peer := os.environ.get("PEER_PYTHON"):
        torchrun = [peer, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        script = str(JOB.with_name("fine_tune_with_torch.py"))
        rows["PyTorch DDP"] = measure_command([*torchrun, "--nproc-per-node=2", script, name])
    table("SmolLM2-135M under AdamW, 2 x 512 tokens, 2 workers", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the memory of whole jobs.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(REPORTS)}")
    names = parser.parse_args().names or list(REPORTS)
    if unknown := set(names) - set(REPORTS):
        parser.error(f"there is no measurement named {unknown.pop()}")
    for name in names:
        REPORTS[name]()


if __name__ == "__main__":
    main()
