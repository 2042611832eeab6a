"""Ranks on several hosts: real ones made of namespaces, or groups that MPICH takes for hosts."""

import pytest

from tests import jobs
from tests.collectives import cases, host_cases
from tests.two_hosts import two_hosts

needs_mpich = pytest.mark.skipif(
    jobs.IS_OPEN_MPI, reason="only MPICH can divide one host into several"
)

IN_FLIGHT = """
import sys, time, numpy as np, collectives
comm = collectives.init()
comm.start_all_reduce(np.ones(3))()
if comm.rank == 2:
    exec(sys.argv[1])
waits = [comm.start_all_reduce(np.ones(2**20)) for _ in range(2)]
for wait in waits:
    wait()
print("passed")
"""


def as_hosts(count):
    """MPICH deals the ranks to them in turn, so that they are not numbered host by host."""
    return {"MPIR_CVAR_NUM_CLIQUES": str(count)}


def test_two_hosts_with_a_link(tmp_path):
    with two_hosts() as cluster:
        cluster.mpiexec([host_cases.__file__, "--link"], (2, 2), cwd=tmp_path)
    cases.check_reports(tmp_path, "mpi", 4, local_ranks=[0, 1, 0, 1])


@pytest.mark.slow
@needs_mpich
def test_three_uneven_hosts_with_interleaved_ranks(tmp_path):
    jobs.run([host_cases.__file__], 4, "mpiexec", as_hosts(3), cwd=tmp_path)
    cases.check_reports(tmp_path, "mpi", 4, local_ranks=[0, 0, 0, 1])


@needs_mpich
@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(0)", 1, "Rank 2 left the job"),
        ("comm.start_all_reduce(np.ones(2**20)); sys.exit(7)", 7, ""),
        ("time.sleep(600)", 1, "rank 2 is at <string>:1"),
    ],
)
def test_a_rank_that_never_comes_for_a_bucket(ending, status, words):
    limit = {"DPT_TIMEOUT": "1"} if "sleep" in ending else {}
    job = jobs.run(["-c", IN_FLIGHT, ending], 3, "mpiexec", as_hosts(2) | limit, check=False)
    assert job.returncode == status, job.stderr
    assert words in job.stderr
    assert "passed" not in job.stdout
