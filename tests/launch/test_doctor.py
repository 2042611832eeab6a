import re

from tests import jobs


def findings(job):
    return dict(re.findall(r"^(all-reduce on \w+|\w+) +(.*)$", job.stdout, re.MULTILINE))


def test_what_is_missing_is_named_and_the_rest_is_tried():
    variables = {"CC": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    found = findings(jobs.run(["--doctor"], env=variables))
    assert found["compiler"] == "not usable: no C compiler named 'no-such-compiler' was found"
    assert "blas" in found["blas"]
    assert "mpiexec" in found["mpi"]
    assert found["gpus"].startswith("not usable")
    assert found["all-reduce on shm"] == found["all-reduce on mpi"] == "ok, workers: 2"
