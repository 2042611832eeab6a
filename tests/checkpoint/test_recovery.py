"""Jobs that lose workers. Each must end with the bits of one that lost none."""

import contextlib
import functools
import json
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests import jobs
from tests.two_hosts import FIRST, SECOND, two_hosts

JOB = Path(__file__).with_name("failing_job.py")
SHARED = {"DPT_SHARE_FROM_MB": "0"}
SAVED, FELL_BACK = "went on alone, and saved", "alling back to the last checkpoint"


def run(folder, plan, *habits, workers=2, way="shm", env=(), options=(), check=True):
    program = [*options, JOB, folder, json.dumps(plan), *habits]
    return jobs.run(program, workers, way, {"DPT_MAX_RESTARTS": "9", **dict(env)}, check)


def result(output):
    return json.loads(output.splitlines()[-1])


@functools.cache
def uninterrupted(*habits, workers=2, options=()):
    with tempfile.TemporaryDirectory() as folder:
        return result(run(folder, [], *habits, workers=workers, options=options).stdout)


def starts(output):
    """The iterations that each start of the script found done."""
    return [int(count) for count in re.findall(r"^from (\d+)", output, re.MULTILINE)]


def test_a_survivor_finishes_the_iteration_that_rank_0_died_in(tmp_path):
    job = run(tmp_path, [[["within 6", 0]]])
    assert job.stderr.splitlines() == [
        "dpt-launch: rank 0 was killed by signal 9 (Killed)",
        f"dpt-launch: rank 1 {SAVED} {tmp_path / 'checkpoint-000002.safetensors'} (what rank 0 "
        "alone does is left out for 2 steps)",
        "dpt-launch: restart 1 of 9",
    ]
    assert starts(job.stdout) == [0, 6] and result(job.stdout) == uninterrupted()


@pytest.mark.slow
def test_deaths_in_a_save_in_validation_and_during_a_recovery(tmp_path):
    plan = [[["saving", 0]], [["validation 0.1", 0]], [["before 10", 2, "raise"], ["alone", 0]]]
    job = run(tmp_path, plan, workers=3)
    assert job.stderr.count("rank 1 went on alone") == 3
    assert re.findall("cost .*;", job.stderr) == ["cost 1 step;"]  # of the validation
    assert starts(job.stdout) == [0, 4, 6, 10]
    assert result(job.stdout) == uninterrupted(workers=3)


@pytest.mark.slow
def test_a_shared_update_is_saved_only_if_it_is_whole(tmp_path):
    job = run(tmp_path, [[["updated 6", 0]], [["updating 10", 1]]], env=SHARED)
    assert "since the failure came in the middle of an update" in job.stderr
    assert "the restart cost 7 steps" in job.stderr  # three of validation, and four of training
    assert starts(job.stdout) == [0, 6, 6] and result(job.stdout) == uninterrupted()


@pytest.mark.slow
def test_a_worker_that_passes_the_timeout_is_left_behind(tmp_path):
    uninterrupted()  # it fills the cache, so that compiling does not seem a stall
    job = run(tmp_path, [[["within 6", 0, "stop"]]], way="mpi", options=["--timeout", 2])
    assert "rank 0 has been stopped" in job.stderr and f"rank 1 {SAVED}" in job.stderr
    assert 6 in starts(job.stdout) and result(job.stdout) == uninterrupted()


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["untraced", "fit", "resized"])
def test_other_ways_of_training(tmp_path, habit):
    job = run(tmp_path, [[["before 8", 0]]], habit)
    assert starts(job.stdout) == [0, 8] and result(job.stdout) == uninterrupted(habit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("local", "needs the lost worker for a collective, and is at .*failing_job.py"),
        ("all_reduce", "needs the lost worker for a collective, and is at .*failing_job.py"),
        ("shard_parameters", "the only copy of a shard"),
        ("defer", "the only copy of a shard"),
        ("rank 0's own", "differs from rank 0's"),
    ],
)
def test_what_the_lost_worker_alone_had_means_a_fallback(tmp_path, habit, reason):
    job = run(tmp_path, [[["within 10", 0]]], habit)
    assert re.search(f"{FELL_BACK}: rank 1 .*{reason}", job.stderr), job.stderr
    lost = 12 if habit in ("all_reduce", "rank 0's own") else 11  # the survivor took one more
    assert f"cost {lost} steps; going on from checkpoint-000001" in job.stderr
    assert starts(job.stdout) == [0, 4]
    assert result(job.stdout)["losses"] == pytest.approx(uninterrupted()["losses"], rel=1e-3)


@pytest.mark.slow
def test_an_exception_on_every_rank_saves_nothing(tmp_path):
    plan = [[["before 3", rank, "raise"] for rank in range(2)]] * 2
    job = run(tmp_path, plan, options=["--max-restarts", 1], check=False)
    assert job.returncode == 1 and "alone" not in job.stderr
    assert "the restart cost 3 steps; going on from the start" in job.stderr
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_pool_is_replaced(tmp_path):
    job = run(tmp_path, [[["within 6", 0, "kill a helper"]]], way="cpu_num")
    assert job.stderr.splitlines() == [
        "dpt: A pool worker ended with status -9. A new pool takes over (restart 1 of 9)."
    ]
    assert starts(job.stdout) == [0] and result(job.stdout) == uninterrupted()


@pytest.mark.slow
def test_a_script_starts_again_if_its_pool_took_a_shard_along(tmp_path):
    job = run(tmp_path, [[["before 6", 0, "kill a helper"]]], "Reduce", way="cpu_num")
    assert FELL_BACK in job.stderr and "the restart cost 1 step;" in job.stderr
    assert starts(job.stdout) == [0, 4] and result(job.stdout) == uninterrupted()


@pytest.mark.slow
def test_a_stopped_pool_worker_does_not_keep_a_script_from_saving(tmp_path):
    plan = [[["before 3", 0, "stop a helper, and terminate"]]]
    job = run(tmp_path, plan, way="cpu_num", check=False)
    assert job.returncode == 143 and "on SIGTERM" in job.stderr


@contextlib.contextmanager
def on_hosts(cluster, folder, plan, *options):
    (folder / "hosts").write_text(f"{SECOND}:1\n{FIRST}:1\n")
    options = ["--hostfile", folder / "hosts", "--bitwise-shards", 2, "--max-restarts", 2, *options]
    command = [jobs.BIN / "dpt-launch", *options, JOB, folder, json.dumps(plan)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = cluster.variables({"DPT_HOST_TIMEOUT": "5"})
    with subprocess.Popen(cluster.command(command), env=variables, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def until_waiting(job):
    lines = []
    while "waiting" not in (line := job.stdout.readline()):
        assert line, job.stderr.read()
        lines.append(line.strip())
    return lines


@pytest.mark.slow
def test_a_host_is_cut_off_and_added_back_through_openssh(tmp_path):
    """It is rank 0's host, whose worker has the folder's lock."""
    plan = [[["within 6", 0, "wait"]], [["before 9", 0, "wait"]]]
    with (
        two_hosts(real_ssh=True) as cluster,
        on_hosts(cluster, tmp_path, plan, "--min-workers", 1) as job,
    ):
        assert until_waiting(job) == ["from 0 on 2"]
        cluster.set_link(SECOND, "down")
        assert until_waiting(job) == ["from 6 on 1"]
        cluster.set_link(SECOND, "up")
        next(x for x in cluster.processes(FIRST) if x.ppid() == job.pid).send_signal(signal.SIGUSR2)
        output, errors = job.communicate(timeout=60)
    assert job.returncode == 0, errors
    assert output.startswith("from 9 on 2\n") and "cost" not in errors, errors
    assert re.findall("going on with (.*)", errors) == [f"{FIRST}:1", f"{FIRST}:1,{SECOND}:1"]
    assert result(output) == uninterrupted(options=("--bitwise-shards", 2))


@pytest.mark.slow
def test_a_survivor_outlives_a_broken_connection_and_an_mpiexec_that_lost_a_host(tmp_path):
    plan = [[["before 3", 0], ["before 3", 1, "pause"]], [["within 6", 0, "wait"]]]
    with two_hosts() as cluster, on_hosts(cluster, tmp_path, plan) as job:
        assert until_waiting(job) == ["from 0 on 2", "from 3 on 2"]
        for process in cluster.processes(SECOND):
            with contextlib.suppress(psutil.NoSuchProcess):  # it has gone with its parent
                process.kill()
        output, errors = job.communicate(timeout=60)
    assert job.returncode == 0 and f"rank 1 {SAVED}" in errors, errors
    assert starts(output) == [6], errors
    assert result(output) == uninterrupted(options=("--bitwise-shards", 2))
