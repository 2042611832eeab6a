"""Times an all-reduce of float32 on one host: dpt's backends beside plain MPI and gloo.

    python benchmarks/all_reduce.py --peers .venv-peers/bin/python

All systems stay loaded and take turns in a shuffled order. A turn gives the median of its calls,
and a ratio is the median, over the rounds, of a system's time over that of shm in that round.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = str(Path(__file__).resolve().parent / "systems/all_reduce_job.py")
SIZES = [2**power for power in (12, 14, 16, 18, 19, 20, 22, 24, 26)]
TURN_BYTES = 2**24
FEWEST_CALLS, MOST_CALLS = 3, 100


class System:
    def __init__(self, name: str, command: list[str], workers: int, stack: contextlib.ExitStack):
        self.name = name
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipes = [folder / str(rank) for rank in range(workers)]
        for pipe in pipes:
            os.mkfifo(pipe)
        self._process = stack.enter_context(
            subprocess.Popen(
                [*command, folder],
                env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
            )
        )
        stack.push(lambda failure, *_: failure and self._process.terminate())
        # Opened for reading too, or this would hang if the system failed to start.
        self._pipes = [stack.enter_context(pipe.open("r+b", buffering=0)) for pipe in pipes]

    def seconds(self, nbytes: int) -> float:
        calls = min(max(TURN_BYTES // nbytes, FEWEST_CALLS), MOST_CALLS)
        for pipe in self._pipes:
            pipe.write(b"%d %d\n" % (nbytes, calls))
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"{self.name} ended with status {self._process.wait()}")
        return json.loads(answer)


def commands(workers: int, peers: str | None) -> dict[str, list[str]]:
    launch = [sys.executable, "-m", "launch", "-n", str(workers), "--backend"]
    mpiexec = [str(Path(sys.executable).with_name("mpiexec")), "-n", str(workers)]
    found = {
        "`shm`": [*launch, "shm", JOB, "dpt"],
        "`mpi`": [*launch, "mpi", JOB, "dpt"],
        "Plain MPI": [*mpiexec, sys.executable, JOB, "mpi4py"],
    }
    if peers:
        torchrun = [peers, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
        found["gloo"] = [*torchrun, f"--nproc-per-node={workers}", JOB, "gloo"]
    return found


def row(systems: list[System], nbytes: int, rounds: int) -> str:
    times: dict[System, list[float]] = {system: [] for system in systems}
    order = random.Random(nbytes)
    for _ in range(rounds):
        for system in order.sample(systems, len(systems)):
            times[system].append(system.seconds(nbytes))
    ours, *others = times.values()
    cells = [f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"]
    cells.append(f"{statistics.median(ours) * 1e6:,.0f}")
    for theirs in others:
        ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
        cells.append(f"{statistics.median(theirs) * 1e6:,.0f} ({ratio:.2f})")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time an all-reduce beside MPI and gloo.")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter with PyTorch")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        systems = [
            System(name, command, options.workers, stack)
            for name, command in commands(options.workers, options.peers).items()
        ]
        for system in systems:
            system.seconds(SIZES[0])  # so that all have started
        print("Microseconds a call, and in brackets the time over that of `shm`:\n")
        print(f"| Size | {' | '.join(system.name for system in systems)} |")
        print("| ---: " * (len(systems) + 1) + "|")
        for nbytes in SIZES:
            print(row(systems, nbytes, options.rounds), flush=True)


if __name__ == "__main__":
    main()
