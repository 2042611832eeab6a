import re

import pytest

from tests import jobs
from tests.cuda.machines import STANDIN


@pytest.mark.slow
def test_the_doctor_says_what_works_what_is_missing_and_what_is_broken(tmp_path):
    (tmp_path / "launch.py").write_text("raise SystemExit('the doctor imported this')")
    variables = STANDIN.env(CC="no-such-compiler", STANDIN_NCCL=0, CUDA_VISIBLE_DEVICES="0,1")
    job = jobs.run(["--doctor"], env=variables, check=False, timeout=240, cwd=tmp_path)
    found = dict(re.findall(r"^(all-reduce on \w+|\w+) +(.*)$", job.stdout, re.MULTILINE))
    assert found["compiler"] == "not usable: no C compiler named 'no-such-compiler' was found"
    assert "blas" in found["blas"]
    assert "mpiexec" in found["mpi"]
    assert found["gpus"] == "2"
    assert found["all-reduce on shm"] == found["all-reduce on mpi"] == "ok, workers: 2"
    assert found["all-reduce on nccl"].startswith("FAILED")
    assert job.returncode == 1
