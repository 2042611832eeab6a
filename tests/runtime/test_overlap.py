"""Steps whose buckets cross between hosts while the backward pass goes on."""

import re

import pytest

from tests import jobs
from tests.runtime import overlap_cases
from tests.two_hosts import two_hosts


@pytest.fixture(scope="module")
def job():
    with two_hosts() as cluster:
        return cluster.mpiexec([overlap_cases.__file__], (2, 1), check=False)


@pytest.mark.parametrize("name", [case.__name__ for case in overlap_cases.CASES])
def test_case(job, name):
    assert job.stdout.count(name) == 3, job.stderr


def test_bitwise_mode_gives_the_hash_of_one_worker(job):
    alone = jobs.run([overlap_cases.__file__], way="cpu_num")
    assert job.returncode == 0, job.stderr
    assert re.findall("[0-9a-f]{64}", job.stdout) == [alone.stdout.split()[-1]] * 3
