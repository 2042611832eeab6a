"""Kills single workers of a job that never saves, and counts the steps that each kill costs.

    python benchmarks/recovery.py --kills 100
    python benchmarks/recovery.py --kills 10 --setups shm:2 --mlp

The kills are spread over the setups. Each must end with the weights of an uninterrupted job,
bit for bit. `hosts` runs on two hosts made of namespaces, which needs root.
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import dpt

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.two_hosts import FIRST, HOSTS, SECOND, two_hosts

JOB = str(Path(__file__).with_name("systems") / "soak_job.py")
SETUPS = ("shm:2", "shm:3", "shm:4", "mpi:2", "mpi:3", "mpi:4", "hosts:2", "hosts:3")
MOST_STEPS_PER_KILL = 40
ENDLESS = 10**9


class Kill(NamedTuple):
    repeated: int
    """The steps that had ended and are taken again, and one more if the job fell back."""
    seconds: float


class Setup:
    def __init__(self, name, flags, stack):
        way, workers = name.split(":")
        self.workers, self._flags = int(workers), flags
        self._cluster = stack.enter_context(two_hosts()) if way == "hosts" else None
        hosts = f"{FIRST}:{self.workers - 1},{SECOND}:1"
        self._options = ["--hosts", hosts] if self._cluster else ["-n", workers, "--backend", way]
        if way != "shm" and self.workers > 2:  # MPI adds in an order of its own
            self._options += ["--bitwise-shards", workers]

    def start(self, folder, steps, restarts=0):
        options = [*self._options, "--max-restarts", str(restarts)]
        command = [sys.executable, "-m", "launch", *options, JOB, folder, str(steps), "0"]
        command += self._flags
        return subprocess.Popen(
            self._cluster.command(command) if self._cluster else command,
            env=self._cluster.variables() if self._cluster else os.environ,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def launcher(self, job):
        process = psutil.Process(job.pid)
        return process.children()[0] if self._cluster else process

    def worker_processes(self, job):
        if self._cluster:
            processes = [x for host in HOSTS for x in self._cluster.processes(host)]
        else:
            processes = psutil.Process(job.pid).children(recursive=True)
        return [x for x in processes if is_worker(x)]

    def final_state(self, folder, steps):
        with self.start(folder, steps) as job:
            output, _ = job.communicate()
        if job.returncode:
            sys.exit(f"The job failed with status {job.returncode}:\n{output[-2000:]}")
        state = dpt.load(Path(folder, "final.safetensors"), return_numpy=True)
        return {name: array.tobytes() for name, array in state.items()}


def is_worker(process):
    with contextlib.suppress(psutil.Error):
        return JOB in process.cmdline() and "launch" not in process.cmdline()
    return False


def events(job, said):
    """The start and the step that any rank announces. Other lines go into `said`."""
    for line in job.stdout:
        if match := re.search(r"start (\d+) step (\d+)", line):
            yield int(match[1]), int(match[2])
        else:
            said.append(line.strip())


def kill_workers(setup, job, count, chance):
    """Yields each Kill. The job's own account of it must agree with what its ranks announced."""
    said = []
    announced = events(job, said)
    start, step = next(announced)
    for _ in range(count):
        victim, due = chance.choice(setup.worker_processes(job)), step
        due += chance.randrange(MOST_STEPS_PER_KILL)
        while step < due:
            step = max(step, next(announced)[1])
        time.sleep(chance.uniform(0, 0.005))
        said.clear()
        victim.kill()
        killed_at, reached = time.monotonic(), step
        for now, step in announced:
            if now > start:
                break
            reached = max(reached, step)
        else:
            sys.exit("The job ended:\n" + "\n".join(said))
        start, seconds, repeated = now, time.monotonic() - killed_at, reached + 1 - step
        account = " ".join(said)
        cost = int(match[1]) if (match := re.search(r"cost (\d+) step", account)) else 0
        if not repeated <= cost <= repeated + 1:  # a step may end, and not be announced
            sys.exit(f"{repeated} steps were repeated, but the job said: {account}")
        has_saved = "went on alone, and" in account
        note = "" if has_saved else f": {account}"
        print(f"  after step {reached}, {repeated} repeated, {seconds:.2f} s{note}", flush=True)
        yield Kill(repeated + (not has_saved), seconds)


def soak(name, count, flags, chance):
    print(f"{name}, {count} kills", flush=True)
    with contextlib.ExitStack() as stack:
        setup = Setup(name, flags, stack)
        killed, straight = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        with setup.start(killed, ENDLESS, restarts=count) as job:
            try:
                kills = list(kill_workers(setup, job, count, chance))
                setup.launcher(job).terminate()
                steps = max((step for _, step in events(job, [])), default=0) + MOST_STEPS_PER_KILL
            finally:
                job.kill()
        if setup.final_state(killed, steps) != setup.final_state(straight, steps):
            sys.exit("The weights or losses differ from the uninterrupted job's.")
    return kills


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS, help="default: all")
    parser.add_argument("--mlp", action="store_true", help="train the benchmarks' mlp")
    options = parser.parse_args()
    chance, kills, setups = random.Random(options.seed), [], options.setups
    for i, name in enumerate(setups):
        if count := len(range(i, options.kills, len(setups))):
            kills += soak(name, count, ["--mlp"] * options.mlp, chance)
    cheap, seconds = sum(x.repeated <= 1 for x in kills), [x.seconds for x in kills]
    print(f"{cheap} of {len(kills)} kills repeated at most one step; the job reported all costs")
    print(f"To the next step: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s")
    print("The weights and losses equal the uninterrupted job's, bit for bit")


if __name__ == "__main__":
    main()
