"""What a step means under a launcher. One job for each backend runs all the cases."""

import pytest

from tests import jobs
from tests.runtime import launched_cases


@pytest.fixture(scope="module", params=jobs.LAUNCHED)
def job(request):
    return jobs.run([launched_cases.__file__], 3, request.param, check=False)


@pytest.mark.parametrize("name", [case.__name__ for case in launched_cases.CASES])
def test_case(job, name):
    assert f"passed {name}\n" in job.stdout, job.stderr


def test_the_job_ends_well(job):
    assert job.returncode == 0, job.stderr
