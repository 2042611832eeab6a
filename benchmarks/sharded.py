"""Measures each host's memory with and without `shard_parameters`, on two hosts.

    sudo .venv/bin/python benchmarks/sharded.py [layers] [table] [--ranks-per-host N]

The hosts are network namespaces of this machine. Memory is the largest sample of the proportional
set size of a host's processes, from the start of the job to its end.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from memory import total_pss

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from tests.two_hosts import HOSTS, Cluster, two_hosts  # noqa: E402

SAMPLE_SECONDS = 0.1


def report(cluster: Cluster, label: str, ranks_per_host: int, *arguments: str) -> None:
    program, peaks = [HERE / "systems/sharded_job.py", *arguments], [0.0, 0.0]
    sent = cluster.bytes_sent()[1]
    with ThreadPoolExecutor() as pool:
        job = pool.submit(cluster.mpiexec, program, ranks_per_host, check=False, timeout=900)
        while not job.done():
            peaks = list(map(max, peaks, (total_pss(cluster.processes(x)) for x in HOSTS)))
            time.sleep(SAMPLE_SECONDS)
    ended, sent = job.result(), (cluster.bytes_sent()[1] - sent) / 1e6
    if ended.returncode and "MemoryError" not in ended.stderr:
        sys.exit(ended.stderr)
    outcome = "out of memory" if ended.returncode else ended.stdout.strip()
    print(f"| {label} | {peaks[0]:,.0f} | {peaks[1]:,.0f} | {sent:,.1f} | {outcome} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure shard_parameters on two hosts.")
    parser.add_argument("names", nargs="*", default=["layers", "table"])
    parser.add_argument("--ranks-per-host", type=int, default=1)
    options = parser.parse_args()
    print("| Job | First host, MB | Second host, MB | Sent by the second, MB | Last loss |")
    print("| --- | ---: | ---: | ---: | --- |")
    with two_hosts() as cluster, tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            for way in ("plain", "sharded"):
                report(cluster, f"{name}, {way}", options.ranks_per_host, name, way)
            for label in ("saved", "resumed and saved"):
                arguments = name, "sharded", f"{folder}/{name}"
                report(cluster, f"{name}, sharded, {label}", options.ranks_per_host, *arguments)


if __name__ == "__main__":
    main()
