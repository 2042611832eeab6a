"""`defer_gradient_sync` sends gradients once, and changes nothing else."""

import pytest

import dpt
from tests import jobs
from tests.runtime import accumulation_cases as cases


@pytest.mark.parametrize("way", cases.WAYS)
def test_shards_end_with_eager_codes_weights(way, tmp_path, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    cases.check(way, tmp_path)


def test_only_the_step_that_applies_gradients_sends_them(monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    cases.check_traffic()


@pytest.mark.slow
@pytest.mark.parametrize(("way", "shared_from"), [("shm", "0"), ("mpi", "inf"), ("cpu_num", "0")])
def test_workers_do_the_same(way, shared_from, tmp_path):
    jobs.run([cases.__file__, tmp_path], 2, way, {"DPT_SHARE_FROM_MB": shared_from}, timeout=300)


def test_weights_may_be_sharded_too(tmp_path, monkeypatch):
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "3")
    monkeypatch.setattr(cases.DEFERRING, "shard_parameters", True)
    cases.check(cases.in_the_last_call, tmp_path)


@pytest.mark.slow
def test_the_pool_may_change_its_size_midway(tmp_path, monkeypatch):
    def changing(run, folder):
        for size, batch in zip("231", cases.BATCHES, strict=True):
            monkeypatch.setenv("CPU_NUM", size)
            run.add(*batch)
        run.apply()

    cases.check(changing, tmp_path)


def test_micro_batches_are_refused():
    with pytest.raises(ValueError, match="more calls on smaller batches"):
        dpt.data_parallel(micro_batches=2, build_strategy=cases.DEFERRING)
