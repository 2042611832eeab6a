"""A rank that leaves ends the job; it never leaves the others waiting."""

import re
import subprocess
import sys
import threading

import pytest

from collectives import CollectiveError
from collectives.shm.control_block import ControlBlock
from collectives.shm.group import ShmGroup
from tests import jobs

SETUPS = [("shm", "shm"), ("mpi", "mpi"), ("mpiexec", "mpi"), ("mpiexec", "shm")]

PROGRAM = """
import sys, time, collectives
comm = collectives.init(sys.argv[1])
comm.barrier()
if comm.rank == 1:
    exec(sys.argv[2])
try:
    comm.barrier()
except collectives.CollectiveError:
    comm.barrier()  # a second try must fail in the same way
print("passed")
"""


def run(tmp_path, source, arguments, way, workers=2):
    script = tmp_path / "program.py"
    script.write_text(source)
    return jobs.run([script, *arguments], workers, way, check=False, timeout=30)


@pytest.mark.parametrize(("way", "backend"), SETUPS)
def test_leaving_with_status_0_fails_the_job(way, backend, tmp_path):
    job = run(tmp_path, PROGRAM, [backend, "sys.exit(0)"], way, workers=3)
    assert job.returncode == 1
    assert "Rank 1 left the job" in job.stderr
    assert "passed" not in job.stdout


@pytest.mark.parametrize("backend", jobs.LAUNCHED)
@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("{}['lost']", 1)])
def test_a_failure_gives_bare_mpiexec_its_status(backend, ending, status, tmp_path):
    """The peer never comes to another collective. tests/launch has the same under dpt-launch."""
    source = PROGRAM.replace("try:", "time.sleep(600)\ntry:")
    job = run(tmp_path, source, [backend, ending], "mpiexec")
    assert job.returncode == status
    notice = f"Abort({status}) on node 1"
    errors = re.sub(r"(?s)-{70,}\n.*?-{70,}\n\0?", "", job.stderr)  # Open MPI's boxed notices
    said = [line for line in errors.splitlines() if not line.startswith(notice)]
    assert said[-1].endswith("KeyError: 'lost'") if status == 1 else not said, job.stderr


def test_only_an_uncaught_exit_counts_under_bare_mpiexec(tmp_path):
    ending = "import contextlib\nwith contextlib.suppress(SystemExit): sys.exit(7)"
    job = run(tmp_path, PROGRAM, ["mpi", ending], "mpiexec")
    assert (job.returncode, job.stdout.count("passed")) == (0, 2)


@pytest.mark.parametrize(
    ("way", "trace", "mark"),
    [("shm", True, "dpt.io.local"), ("mpi", False, ""), ("mpiexec", True, "")],
)
def test_running_out_of_batches_names_the_last_step(way, trace, mark, tmp_path):
    source = f"""
import numpy as np, dpt
step = dpt.data_parallel(trace={trace})(lambda x: x.sum())
for _ in range(5 - 2 * dpt.distributed.get_rank()):
    step({mark}(np.ones(4)))
"""
    job = run(tmp_path, source, [], way)
    assert job.returncode == 1
    assert "Rank 1 left the job after step 3 " in job.stderr


@pytest.mark.parametrize("way", jobs.LAUNCHED)
def test_leaving_without_exit_handlers(way, tmp_path):
    job = run(tmp_path, PROGRAM, [way, "import os; os._exit(0)"], way)
    assert job.returncode == 1
    assert "rank 1 left the job" in job.stderr.lower()


@pytest.mark.parametrize("way", [*jobs.LAUNCHED, "mpiexec"])
def test_leaving_before_connecting(way, tmp_path):
    source = """
import collectives
if collectives.environment.membership().rank == 0:
    collectives.init().barrier()
"""
    job = run(tmp_path, source, [], way)
    assert job.returncode == 1
    assert "Rank 1 left the job" in job.stderr


def test_raising_before_connecting_under_bare_mpiexec(tmp_path):
    source = """
import collectives
{0: "found"}[collectives.environment.membership().rank]
collectives.init().barrier()
"""
    job = run(tmp_path, source, [], "mpiexec")
    assert job.returncode == 1
    assert "KeyError: 1" in job.stderr


def test_never_connecting_under_bare_mpiexec(tmp_path):
    job = run(tmp_path, "import collectives", [], "mpiexec")
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


@pytest.mark.parametrize(("way", "backend"), SETUPS)
def test_a_rank_may_work_on_after_the_others_finish(way, backend, tmp_path):
    source = """
import sys, time, collectives
comm = collectives.init(sys.argv[1])
comm.barrier()
if comm.rank:
    sys.exit()
time.sleep(0.4)
print("saved")
"""
    job = run(tmp_path, source, [backend], way)
    assert (job.returncode, job.stdout, job.stderr) == (0, "saved\n", "")


def test_a_rank_that_dies_inside_a_barrier():
    """Rank 1 arrives and dies before its second signal, which only rank 3 waits for."""
    block = ControlBlock(4)
    code = (
        "import os; from collectives.shm import group;"
        "group.Barrier._wait = lambda *_: os._exit(0);"
        f"group.ShmGroup({block.address!r}, 1, 4).barrier()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=jobs.ROOT)
    peers = [ShmGroup(block.address, rank, 4) for rank in (0, 2, 3)]
    errors = {}

    def wait(comm):
        try:
            comm.barrier()
        except CollectiveError as error:
            errors[comm.rank] = str(error)

    threads = [threading.Thread(target=wait, args=[comm], daemon=True) for comm in peers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    block.close()
    assert "Rank 1 left" in errors[3]


def test_a_launcher_that_mpi_does_not_know_is_refused():
    variables = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    program = ["-c", "import collectives; collectives.init()"]
    job = jobs.run(program, way="cpu_num", env=variables, check=False)
    assert job.returncode == 1
    assert "started 4 workers, but MPI sees 1" in job.stderr


def test_mpi_is_refused_for_workers_that_it_did_not_start(tmp_path):
    job = run(tmp_path, PROGRAM, ["mpi", ""], "shm")
    assert job.returncode == 1
    assert "dpt-launch --backend mpi" in job.stderr


def test_a_forked_child_is_refused_mpi_and_its_parent_goes_on(tmp_path):
    source = """
import os, collectives
comm = collectives.init()
if os.fork() == 0:
    try:
        comm.barrier()
    except collectives.CollectiveError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(comm.all_gather_object(comm.rank))
"""
    job = run(tmp_path, source, [], "mpi")
    assert job.stdout.count("MPI does not work in a forked process") == 2
    assert job.stdout.count("[0, 1]") == 2 and job.returncode == 0
