"""Workers meet inside a step's native calls, and still notice all that can go wrong there."""

from pathlib import Path

import pytest

from tests import jobs

JOB = Path(__file__).with_name("waiting_job.py")


@pytest.mark.parametrize(
    ("case", "workers"), [("lateness", 3), pytest.param("no compiler", 2, marks=pytest.mark.slow)]
)
def test_a_late_worker_is_awaited_asleep(case, workers):
    job = jobs.run([JOB, case], workers, env={"DPT_SHARE_FROM_MB": "0"})
    assert job.stdout.count("kept up") == workers
    assert job.stderr.count("Rank 1 cannot compile C") == (case == "no compiler")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("departure", "Rank 1 left the job after step 3"),
        ("mismatch", "rank 0: a step's all_gather of float64"),
        pytest.param("stall", "StallError: Rank 0 gave up", marks=pytest.mark.slow),
    ],
)
def test_a_wait_that_cannot_end_is_an_error(case, message):
    job = jobs.run([JOB, case], 2, check=False)
    assert job.returncode and message in job.stderr, job.stderr
