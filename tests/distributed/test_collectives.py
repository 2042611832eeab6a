import pytest

import dpt
from tests import jobs
from tests.distributed import collective_job


@pytest.mark.parametrize(("workers", "way"), [(3, "shm"), (2, "mpi")])
def test_launched_workers(workers, way):
    jobs.run([collective_job.__file__], workers, way)


@pytest.mark.parametrize("cpu_num", ["1", "3"])
def test_one_script(cpu_num, monkeypatch):
    monkeypatch.setenv("CPU_NUM", cpu_num)
    collective_job.main()


def test_a_static_program_refuses_its_variables_only():
    eager = dpt.ones([2])
    dpt.enable_static()
    dpt.distributed.all_reduce(eager)
    assert eager.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="stand for the whole batch"):
        dpt.distributed.all_reduce(dpt.static.data("x", [2]))
