"""Measures how soon the first step ends, and whether memory stays flat, with 2 workers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
SCRIPT = [str(HERE / "systems/with_dpt.py"), "mlp"]
WAYS = {
    "dpt-launch": ([sys.executable, "-m", "launch", "-n", "2", *SCRIPT], {}),
    "CPU_NUM": ([sys.executable, *SCRIPT], {"CPU_NUM": "2"}),
}


def start(way: str, cache: str) -> subprocess.Popen[str]:
    command, variables = WAYS[way]
    env = {**os.environ, **variables, "PYTHONPATH": str(HERE), "DPT_CACHE_DIR": cache}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)


def run(job: subprocess.Popen[str], steps: int) -> None:
    print(steps, file=job.stdin, flush=True)
    if not job.stdout.readline():
        sys.exit(f"the job ended with status {job.wait()}")


def seconds_to_first_step(way: str, cache: str) -> float:
    began = time.perf_counter()
    with start(way, cache) as job:
        run(job, 1)
        return time.perf_counter() - began


def resident_megabytes(job: subprocess.Popen[str]) -> list[float]:
    """Of the job's first process and of its descendants."""
    root = psutil.Process(job.pid)
    return [round(x.memory_info().rss / 1e6, 1) for x in (root, *root.children(recursive=True))]


def main() -> None:
    for way in WAYS:
        cold, warm = [], []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(seconds_to_first_step(way, cache))
                warm.append(seconds_to_first_step(way, cache))
        cold_time, warm_time = statistics.median(cold), statistics.median(warm)
        print(f"{way}: first step after {warm_time:.2f} s, or {cold_time:.2f} s with a cold cache")
        with tempfile.TemporaryDirectory() as cache, start(way, cache) as job:
            for total, more in ((1000, 1000), (50_000, 49_000)):
                run(job, more)
                print(f"{way}: after {total:,} steps, MB in each process:", resident_megabytes(job))


if __name__ == "__main__":
    main()
