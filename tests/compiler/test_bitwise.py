import functools
import re
from pathlib import Path

import numpy as np
import pytest

import dpt
from tests import jobs
from tests.compiler import cases

SCRIPT = Path(__file__).with_name("bitwise.py")


@functools.cache
def hashes(workers, way, strategy="AllReduce", shards="6"):
    job = jobs.run([SCRIPT, strategy], workers, way, env={"DPT_BITWISE_SHARDS": shards})
    return set(re.findall(r"[0-9a-f]{64}", job.stdout))


@pytest.mark.parametrize(
    "job",
    [
        pytest.param((2, "shm"), marks=pytest.mark.slow),
        (3, "shm"),
        pytest.param((4, "shm"), marks=pytest.mark.slow),
        (2, "mpi"),
        pytest.param((4, "mpi"), marks=pytest.mark.slow),
        pytest.param((3, "cpu_num"), marks=pytest.mark.slow),
        pytest.param((2, "shm", "Reduce"), marks=pytest.mark.slow),
        pytest.param((3, "mpi", "Reduce"), marks=pytest.mark.slow),
        pytest.param((4, "shm", "sharded"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_hash_at_any_worker_count(job):
    assert len(hashes(1, "cpu_num")) == 1
    assert hashes(*job) == hashes(1, "cpu_num")


@pytest.mark.slow
def test_without_it_the_bits_differ():
    assert hashes(2, "shm", shards="") != hashes(1, "cpu_num", shards="")


@pytest.mark.parametrize("model", ["masked tokens", "pooled words"])
def test_it_holds_with_micro_batches_and_agrees_with_eager_code(model, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    sums = set()
    for workers in "123":
        monkeypatch.setenv("CPU_NUM", workers)
        sums.add(
            cases.checksum(cases.train(cases.MODELS[model], dpt.data_parallel(micro_batches=2)))
        )
    assert len(sums) == 1
    cases.check(model)


def test_more_workers_than_shards(monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "2")
    monkeypatch.setenv("CPU_NUM", "3")
    with pytest.raises(ValueError, match="2 shards, which is too few for 3 workers"):
        dpt.data_parallel(dpt.mean)(np.ones(4))
