"""A slow rank is named with its source line. The test decides when it goes on."""

import os
import subprocess
from pathlib import Path

import pytest

from tests import jobs

SLOW = """
import ctypes, collectives
comm = collectives.init()
comm.barrier()
if rank == 1:
    open("first", "rb").read()  # asleep
comm.barrier()
if rank == 0:
    ctypes.PyDLL(None).open(b"second", os.O_RDONLY)  # in C, with the interpreter's lock
comm.barrier()
print("finished")
"""


def line_number(text):
    lines = Path("program.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize(("way", "workers"), [("shm", 3), ("mpi", 4), ("mpiexec", 2)])
def test_a_stall_is_reported_and_training_goes_on(way, workers, script, start, tmp_path):
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    for gate in ("first", "second"):
        os.mkfifo(gate)
    # MPICH then treats the ranks as on hosts of two, so one that cannot answer needs its neighbour.
    variables = {"DPT_STALL_WARNING": "0.1", "MPIR_CVAR_NUM_CLIQUES": str(workers // 2)}
    job = start([script(SLOW)], workers, way, variables, text=True, **pipes)
    for rank, gate in [(1, "first"), (0, "second")]:
        report = f"rank {rank} is at {tmp_path}/program.py:{line_number(gate)}, in <module>"
        assert any(report in line for line in iter(job.stderr.readline, ""))
        os.close(os.open(gate, os.O_WRONLY))
    output = job.communicate(timeout=30)[0]
    assert output.count("finished") == output.count("\n") == workers
    assert job.returncode == 0


@pytest.mark.parametrize("way", [*jobs.LAUNCHED, "mpiexec"])
def test_a_timeout_ends_the_job(way, script):
    program = script("""
import collectives
os.environ["DPT_TIMEOUT"] = "0.3"
comm = collectives.init()
open(f"{rank}", "w").close()
while rank == 1 or not os.path.exists("1"): time.sleep(0.01)
comm.barrier()
""")
    job = jobs.run([program], 2, way, check=False, timeout=60)
    assert job.returncode == 1
    assert job.stderr.count("Traceback") == 1
    assert "StallError: Rank 0 gave up" in job.stderr
    assert "rank 1 is at" in job.stderr


@pytest.mark.any_mpi
def test_a_wait_for_a_rank_to_connect_is_reported_and_limited(script, backend):
    program = script("""
time.sleep(600 * rank)
import collectives.mpi.startup
collectives.mpi.startup._START_SECONDS = 0
collectives.init().barrier()
""")
    variables = {"DPT_STALL_WARNING": "0.1"}
    job = jobs.run(["--timeout", 0.7, program], 2, backend, variables, check=False, timeout=60)
    assert job.returncode == 1
    assert "the limit, from --timeout or DPT_TIMEOUT, is 0.7 s" in job.stderr
    if backend == "shm":
        assert "rank 1 has not reached its first" in job.stderr
    else:
        assert job.stderr.splitlines()[0].endswith("has not reached its first step or collective")


@pytest.mark.parametrize(
    "limit",
    ["collectives.init()._monitor._timeout = 0.1", "os.environ['DPT_TIMEOUT'] = '0.1'"],
    ids=["connected", "never connected"],
)
def test_a_rank_that_has_finished_waits_without_a_limit(limit, script):
    program = script(f"""
import collectives.mpi.startup
collectives.mpi.startup._START_SECONDS = 0
{limit}
time.sleep(0.8 * rank)
""")
    assert jobs.run([program], 2, "mpi").stderr == ""
