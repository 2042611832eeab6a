"""A scheduler's signals, sent to the launcher alone or to every process of the job."""

import os
import signal
import subprocess

import psutil
import pytest

from tests import jobs

SAVING = """
import collectives
comm, heard = collectives.init(), []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.append(number))

def train_until(number):
    while not all(comm.all_gather_object(number in heard)):
        time.sleep(0.01)

comm.barrier()
sys.stdout.write("ready\\n")
train_until(signal.SIGUSR1)
sys.stdout.write("going on\\n")
train_until(signal.SIGTERM)
if rank == 0:
    time.sleep(1.2)  # longer than the peers of a failed worker are given
print("saved", *heard)
sys.exit(143)
"""


def to_launcher(job, number):
    job.send_signal(number)


def to_every_process(job, number):
    launcher = psutil.Process(job.pid)
    for process in [launcher, *launcher.children(recursive=True)]:
        process.send_signal(number)


@pytest.fixture
def ready(script, start):
    def ready(source, backend, *flags, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        job = start([*flags, script(source)], 2, backend, bufsize=0, **pipes, **options)
        expect(job, b"ready")
        return job

    return ready


def expect(job, text):
    for _ in range(2):
        assert text in job.stdout.readline()


@pytest.mark.parametrize("send", [to_launcher, to_every_process])
@pytest.mark.any_mpi
def test_workers_hear_each_signal_once_and_have_time_to_save(send, backend, ready):
    under_nohup = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
    job = ready(SAVING, backend, "--max-restarts", 1, **under_nohup)
    send(job, signal.SIGHUP)
    send(job, signal.SIGUSR1)
    expect(job, b"going on")
    send(job, signal.SIGTERM)
    output, errors = job.communicate(timeout=30)
    assert (job.returncode, errors) == (143, b"")
    assert sorted(output.splitlines()) == [b"[rank 1] saved 10 15", b"saved 10 15"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_workers_with_no_handler_die_at_once(number, ready):
    job = ready(
        "print('ready'); time.sleep(600)",
        "shm",
        *["--grace-period", 600, "--max-restarts", 1],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    job.send_signal(number)
    assert job.communicate(timeout=30) == (b"", b"")
    assert job.returncode == 128 + number


def test_the_grace_period_runs_out(ready):
    source = """
if rank == 1:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdout.write("ready\\n")
time.sleep(600)
"""
    job = ready(source, "shm", "--grace-period", 0.5, start_new_session=True)
    os.killpg(job.pid, signal.SIGTERM)
    errors = job.communicate(timeout=30)[1]
    assert job.returncode == 143
    assert errors == b"dpt-launch: the grace period of 0.5 s ran out; killed rank 1\n"


def test_a_rank_in_mpis_start_does_not_wait_for_one_that_sigterm_has_ended(ready):
    source = """
import collectives
if rank == 0:
    signal.signal(signal.SIGTERM, lambda *_: None)
sys.stdout.write("ready\\n")
time.sleep(600) if rank else collectives.init()
"""
    job = ready(source, "mpi", "--grace-period", 600)
    job.terminate()
    assert job.communicate(timeout=30) == (b"", b"") and job.returncode == 143


def test_sigusr2_restarts_a_job_and_is_no_failure(ready):
    source = """
sys.stdout.write("ready\\n")
if os.environ["DPT_RESTART_COUNT"] == "0":
    time.sleep(600)
"""
    job = ready(source, "shm")
    job.send_signal(signal.SIGUSR2)
    expect(job, b"ready")
    assert job.communicate(timeout=30)[1] == b"dpt-launch: restart on SIGUSR2\n"
    assert job.returncode == 0


def test_a_save_that_fails_is_reported(ready):
    source = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143 if rank else 4))
sys.stdout.write("ready\\n")
time.sleep(600)
"""
    job = ready(source, "shm", "--max-restarts", 1)
    job.terminate()
    assert job.communicate(timeout=30)[1] == b"dpt-launch: rank 0 exited with status 4\n"
    assert job.returncode == 4


@pytest.mark.skipif(jobs.IS_OPEN_MPI, reason="its mpiexec kills the ranks soon after SIGTERM")
def test_under_bare_mpiexec_a_rank_that_obeys_sigterm_waits_for_its_peers(ready):
    job = ready(
        SAVING.replace("SIGUSR1)\n", "SIGTERM)\n"), "mpiexec", env={"PYTHONUNBUFFERED": "1"}
    )
    job.terminate()
    assert job.communicate(timeout=30)[0].count(b"saved") == 2
