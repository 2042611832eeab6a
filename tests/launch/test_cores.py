import os

import pytest

from launch import cores
from tests import jobs


@pytest.fixture(autouse=True)
def no_thread_settings(monkeypatch):
    for name in cores.THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "9900000 100000"}, 64),
        ({"jobs/cpu.max": "300000 100000", "jobs/mine/cpu.max": "800000 100000"}, 3),
        ({"jobs/other/cpu.max": "100000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/old/cpu.cfs_quota_us": "200000", "cpu/old/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_a_quota_limits_the_cores(files, expected, tmp_path, monkeypatch):
    for name, text in {**files, "own": "2:cpu,cpuacct:/old\n0::/jobs/mine"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert cores.usable_cores(tmp_path) == expected


def test_workers_share_the_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    assert [cores.threads_per_worker(n) for n in (1, 2, 3, 8)] == [4, 2, 1, 1]


def test_workers_get_their_share_unless_the_user_chose(script, backend):
    program = script(f"print(*map(os.environ.get, {cores.THREAD_VARIABLES}))")
    share = max(1, cores.usable_cores() // 2)
    assert f"[rank 1] {share} {share} {share}\n" in jobs.run([program], 2, backend).stdout
    job = jobs.run([program], 2, backend, env={"OMP_NUM_THREADS": "3"})
    assert "[rank 1] 3 None None\n" in job.stdout
