"""Times a training step of dpt beside its peers, on the same cores.

    python -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/requirements.txt
    python benchmarks/compare.py --peers .venv-peers/bin/python [WORKLOAD...]

All systems stay loaded and take turns in a shuffled order, so drift in the machine's speed hits
them alike. A ratio is the median, over the rounds, of a system's time over dpt's in that round.
"""

import argparse
import functools
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from architectures import ARCHITECTURES
from workloads import SMALL

from collectives.cores import BITWISE_SHARDS, THREAD_VARIABLES, usable_cores

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = 3
TOLERANCE, BFLOAT16_TOLERANCE = 1e-4, 2**-7
LIMIT = "Products alone, at the peak rate"
SHARDS = 8
# PyTorch allocates at every step, and is faster if freed memory is not given back to the system.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
PATIENT = {"DPT_STALL_WARNING": "3600"}  # workers wait while the other systems take their turns
GPU_WORKLOADS = ("mlp", "wide", "cnn", "gpt")
SETTLE_SECONDS = 0.15  # for the previous system's threads to stop spinning


class System:
    """A command that serves steps. It starts when it is first asked for some."""

    def __init__(self, name: str, command: list[str], **variables: str) -> None:
        self.name, self._command, self._variables = name, command, variables
        self.times: list[float] = []

    @functools.cached_property
    def _process(self) -> subprocess.Popen[str]:
        ignored = (*THREAD_VARIABLES, "CPU_NUM", BITWISE_SHARDS)
        inherited = {key: text for key, text in os.environ.items() if key not in ignored}
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        return subprocess.Popen(
            self._command,
            env={**inherited, **PATIENT, "PYTHONPATH": path, **self._variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, steps: int) -> dict[str, float]:
        print(steps, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"{self.name} ended with status {self._process.wait()}")
        return json.loads(answer)

    def note_peak_memory(self) -> None:
        """Of the processes that train, and not of launchers, whose only work is their children."""
        root = psutil.Process(self._process.pid)
        workers = [x for x in root.children(recursive=True) if not x.children()]
        workers += [root] if "systems" in root.cmdline()[1] else []
        self.megabytes = sum(map(peak_bytes, workers)) / 1e6 or math.nan

    def stop(self) -> None:
        if "_process" in vars(self):
            self._process.communicate("0\n")


def peak_bytes(process: psutil.Process) -> int:
    """Zero for one that has ended, as torch.compile's helpers do, and where /proc has no peak."""
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
    except OSError:
        return 0
    return sum(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))


def with_threads(count: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(count))


def start_dpt(workload: str, cores: int) -> list[System]:
    script = [str(HERE / "systems/with_dpt.py"), workload]
    python, launch = [sys.executable], [sys.executable, "-m", "launch", "-n", str(cores)]
    workers = f"dpt, {cores} workers"
    systems = [
        System(workers, launch + script),
        System(f"dpt, 1 worker, {cores} threads", python + script, **with_threads(cores)),
    ]
    if workload not in SMALL:
        return [
            *systems,
            System(f"{workers}, bfloat16", [*launch, *script, "--bfloat16"]),
            System(f"dpt, eager, {cores} threads", [*python, *script, "--eager"]),
            System(LIMIT, [*python, str(HERE / "systems/limit.py"), workload]),
        ]
    systems += [
        System(f"{workers}, MPI", [*launch, "--backend", "mpi", *script]),
        System(f"dpt, CPU_NUM={cores}", python + script, CPU_NUM=str(cores)),
        System("dpt, 1 worker, 1 thread", python + script, **with_threads(1)),
    ]
    if workload == "bow":
        name = f"{workers}, table 10 times as large"
        systems.append(System(name, [*launch, *script, "--spread=10"]))
    if workload == "wide" and cores <= SHARDS:
        name = f"{workers}, bitwise with K = {SHARDS}"
        systems.append(System(name, launch + script, **{BITWISE_SHARDS: str(SHARDS)}))
    return systems


def start_peers(python: str, workload: str, cores: int) -> list[System]:
    torch = [str(HERE / "systems/with_torch.py"), workload]
    jax = [python, str(HERE / "systems/with_jax.py"), workload]
    ddp = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ddp += [f"--nproc-per-node={cores}", *torch]
    each = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **KEEP_MEMORY}
    threaded = {"OMP_NUM_THREADS": str(cores), **KEEP_MEMORY}
    systems = [
        System(f"PyTorch DDP, {cores} workers", ddp, **each),
        System(f"PyTorch, {cores} threads", [python, *torch], **threaded),
    ]
    if workload != "bow":  # torch.compile takes no sparse gradients
        name = f"PyTorch DDP, {cores} workers, torch.compile"
        systems.append(System(name, [*ddp, "--compile"], **each))
    if workload in SMALL:
        devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cores)}
        systems.append(System("JAX, 1 device", jax, JAX_PLATFORMS="cpu"))
        systems.append(System(f"JAX, {cores} devices", jax, **devices))
    return systems


def start_on_gpu(peers: str | None, workload: str) -> list[System]:
    """The published architectures run in bfloat16, as they usually do there."""
    flags, suffix = ([], "") if workload in SMALL else (["--bfloat16"], ", bfloat16")
    ours = [sys.executable, str(HERE / "systems/with_dpt.py"), workload, *flags]
    systems = [System(f"dpt, 1 GPU{suffix}", ours, DPT_DEVICE="gpu")]
    if peers:
        torch = [peers, str(HERE / "systems/with_torch_gpu.py"), workload, *flags]
        systems.append(System(f"PyTorch, eager{suffix}", [*torch, "eager"]))
        systems.append(System(f"PyTorch, torch.compile{suffix}", [*torch, "compile"]))
        if workload in SMALL:
            systems.append(System("PyTorch, CUDA graph", [*torch, "graph"]))
    return systems


def measure(systems: list[System], rounds: int, seconds: float = 0, steps: int = 0) -> None:
    """A system's turn is about so many seconds, or else so many steps."""
    losses = [system.run(steps or WARM_UP_STEPS)["loss"] for system in systems]
    for system, loss in zip(systems, losses, strict=True):
        tolerance = BFLOAT16_TOLERANCE if "bfloat16" in system.name else TOLERANCE
        if system.name != LIMIT and not math.isclose(loss, losses[0], rel_tol=tolerance):
            sys.exit(f"{system.name} is not doing the same work: loss {loss}, not {losses[0]}")
    turns = {s: steps or math.ceil(seconds / s.run(1)["seconds"]) for s in systems}
    order = random.Random(0)
    for _ in range(rounds):
        for system in order.sample(systems, len(systems)):
            time.sleep(SETTLE_SECONDS)
            system.times.append(system.run(turns[system])["seconds"])
    for system in systems:
        system.note_peak_memory()


def ratios_of(system: System, ours: System) -> list[float]:
    """The quartiles of its time over ours."""
    return statistics.quantiles(a / b for a, b in zip(system.times, ours.times, strict=True))


def report(workload: str, systems: list[System]) -> None:
    print(f"\n| {workload} | ms a step | time over dpt's | middle half of the rounds | peak MB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for system in systems:
        low, median, high = ratios_of(system, systems[0])
        step = statistics.median(system.times) * 1000
        cells = f"{step:.3g} | {median:.2f} | {low:.2f} to {high:.2f} | {system.megabytes:.0f}"
        print(f"| {system.name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a training step of dpt beside its peers.")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--gpu", action="store_true", help="on one GPU, beside PyTorch")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter with PyTorch and JAX")
    parser.add_argument("--systems", default="", metavar="PATTERN", help="only those beside dpt")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.4, help="each system's turn")
    options = parser.parse_args()
    for workload in options.workloads or (GPU_WORKLOADS if options.gpu else ARCHITECTURES | SMALL):
        if options.gpu:
            systems = start_on_gpu(options.peers, workload)
        else:
            systems = start_dpt(workload, usable_cores())
            systems += start_peers(options.peers, workload, usable_cores()) if options.peers else []
        systems[1:] = [x for x in systems[1:] if re.search(options.systems, x.name)]
        try:
            measure(systems, options.rounds, options.seconds)
        finally:
            for system in systems:
                system.stop()
        report(workload, systems)


if __name__ == "__main__":
    main()
