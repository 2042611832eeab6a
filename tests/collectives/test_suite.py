"""One suite for every backend and every way to start it. The cases are in `cases.py`."""

import pytest

from tests import jobs
from tests.collectives import cases

SETUPS = [
    *[(way, None, size) for way in jobs.LAUNCHED for size in (1, 2, 3)],
    *[pytest.param(way, None, 4, marks=pytest.mark.slow) for way in jobs.LAUNCHED],
    ("mpiexec", None, 2),
    ("mpiexec", "shm", 3),
    ("cpu_num", None, 2),
]


@pytest.mark.parametrize(("way", "backend", "workers"), SETUPS)
def test_collectives(way, backend, workers, tmp_path):
    jobs.run([cases.__file__, *filter(None, [backend])], workers, way, cwd=tmp_path)
    size = 1 if way == "cpu_num" else workers
    backend = backend or ("mpi" if way.startswith("mpi") else "shm")
    cases.check_reports(tmp_path, backend, size)
