"""Checkpoints under real workers. One job for each way to run does all the cases."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

import dpt
from tests import jobs
from tests.checkpoint import job_cases, saving_cases
from tests.checkpoint.machine import Counter, on_disk
from tests.checkpoint.training import Run

WORKERS = {"shm": 4, "mpi": 3, "cpu_num": 2}


@pytest.fixture(scope="module", autouse=True)
def bitwise():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DPT_BITWISE_SHARDS", "4")
        yield


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unused"), dpt.data_parallel).train().outcome()


@pytest.fixture(scope="module")
def finished(tmp_path_factory, straight):
    """Each way's job and folder. Each job first resumes what the one before it left."""
    given, results = tmp_path_factory.mktemp("given"), {}
    Run(given, dpt.data_parallel).save_at("step 7")
    for way, workers in WORKERS.items():
        root = tmp_path_factory.mktemp(way)
        dpt.save(straight, root / "straight")
        (root / "given").symlink_to(given)
        results[way] = jobs.run([job_cases.__file__, root], workers, way, check=False), root
        given = root / "stopped"
    return results


@pytest.mark.slow
@pytest.mark.parametrize("way", WORKERS)
@pytest.mark.parametrize("name", [case.__name__ for case in job_cases.CASES])
def test_case(finished, way, name):
    job, _ = finished[way]
    assert f"passed {name}\n" in job.stdout, job.stderr


@pytest.mark.parametrize("way", WORKERS)
def test_sigterm_saves_at_one_iteration_and_one_worker_resumes(finished, straight, way):
    job, root = finished[way]
    assert job.returncode == 143, job.stderr
    assert job.stderr.count("on SIGTERM") == 1 and "Traceback" not in job.stderr
    run = Run(root / "stopped", dpt.data_parallel)
    assert run.checkpointer.restore() and len(run.progress["losses"]) == 7
    assert run.train().outcome() == straight


@pytest.mark.parametrize("way", jobs.WAYS)
def test_a_restart_resumes_and_a_schedulers_sigterm_saves(tmp_path, straight, way):
    is_launched = way in jobs.LAUNCHED
    program = [Path(__file__).with_name("scheduled_job.py"), tmp_path]
    options = ["--max-restarts", 2] if is_launched else []
    arguments, variables = jobs.command([*options, *program], 2, way)
    env = {**os.environ, "PYTHONPATH": str(jobs.ROOT), **variables}
    with subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == ("resumed\n" if is_launched else "started\n")
            helpers = [] if is_launched else psutil.Process(job.pid).children()
            for process in (*helpers, job):  # a scheduler signals every process of a job
                process.terminate()
            assert job.wait(60) == 143
        finally:
            job.kill()
    run = Run(tmp_path, dpt.data_parallel)
    assert run.checkpointer.restore() and len(run.progress["losses"]) == 12
    assert run.train().outcome() == straight


@pytest.mark.parametrize(("way", "workers"), [("cpu_num", 1), ("shm", 2)])
def test_a_sigterm_before_restore_loses_nothing(tmp_path, way, workers):
    Counter(tmp_path).train(50)
    program = [Path(__file__).with_name("starting_job.py"), tmp_path]
    arguments, variables = jobs.command(program, workers, way)
    env = {**os.environ, "PYTHONPATH": str(jobs.ROOT), **variables}
    with subprocess.Popen(arguments, env=env, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "started\n"
            job.terminate()
            assert job.wait(60) == 143
        finally:
            job.kill()
    run = Counter(tmp_path)
    # Launched workers hear of the signal only in their first step, which is after restore().
    assert run.restore() and run.steps == 150 + (way in jobs.LAUNCHED and workers > 1)
    assert run.progress["epoch"] == 50
    run.train(2)
    assert list(on_disk(tmp_path).values()) == [153, 156]


@pytest.mark.slow
@pytest.mark.parametrize("way", WORKERS)
def test_ways_of_saving(tmp_path, way):
    job = jobs.run([saving_cases.__file__, tmp_path], 2, way)
    assert job.stdout.count("passed") == len(saving_cases.CASES)


@pytest.mark.slow
def test_a_short_soak():
    job = jobs.run([jobs.ROOT / "benchmarks" / "soak.py", "--kills", 2, "--seed", 1], 1, "cpu_num")
    assert "2 kills within 30 steps" in job.stdout and "bit for bit" in job.stdout


@pytest.mark.slow
def test_a_short_soak_of_recovery():
    program = [jobs.ROOT / "benchmarks" / "recovery.py", "--kills", 1, "--setups", "shm:2"]
    assert "bit for bit" in jobs.run(program, 1, "cpu_num").stdout
