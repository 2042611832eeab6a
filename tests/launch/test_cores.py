import os

import pytest

from collectives import cores
from collectives.cores import share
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
    monkeypatch.setattr("collectives.cores._OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert cores.usable_cores(tmp_path) == expected


def test_workers_share_the_cores(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    assert [cores.threads_per_worker(n) for n in (1, 2, 3, 8)] == [4, 2, 1, 1]


@pytest.mark.parametrize(
    ("variables", "own_cores", "threads"),
    [
        ({"MPI_LOCALNRANKS": "4"}, 64, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 32, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),8", "SLURM_NODEID": "2"}, 64, 32),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x3),8", "SLURM_NODEID": "3"}, 64, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "8"}, 8, 2),
    ],
)
def test_a_ranks_share_without_the_launcher(variables, own_cores, threads, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("collectives.cores.usable_cores", lambda pid=0: 64 if pid else own_cores)
    assert share() == threads


def test_under_bare_mpiexec_blas_gets_its_share(script):
    program = script("""
import numpy, collectives, threadpoolctl
collectives.init()
sys.stdout.write(f"{threadpoolctl.threadpool_info()[0]['num_threads']}\\n")
""")
    workers = min(cores.usable_cores(), 2)
    threads = map(int, jobs.run([program], workers, "mpiexec").stdout.split())
    assert 0 < sum(threads) <= cores.usable_cores()


def test_workers_get_their_share_unless_the_user_chose(script, backend):
    program = script(f"print(*map(os.environ.get, {cores.THREAD_VARIABLES}))")
    half = max(1, cores.usable_cores() // 2)
    assert f"[rank 1] {half} {half} {half}\n" in jobs.run([program], 2, backend).stdout
    job = jobs.run([program], 2, backend, env={"OMP_NUM_THREADS": "3"})
    assert "[rank 1] 3 None None\n" in job.stdout
