"""Peers here never finish, so a job that ends at all was ended by the launcher."""

import os
import select
import signal
import subprocess

import pytest

from tests import jobs

KILLED = "was killed by signal 9 (Killed)"


@pytest.mark.parametrize(
    ("ending", "status", "how"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("raise SystemExit(6)", 6, "exited with status 6"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, KILLED),
    ],
)
def test_a_failure_ends_waiting_busy_and_sleeping_peers(ending, status, how, script, backend):
    program = script(f"""
import collectives
comm = collectives.init()
comm.barrier()
if rank == 0:
    comm.barrier()
if rank == 1:
    {ending}
while rank == 2:
    pass
time.sleep(600)
""")
    job = jobs.run([program], 4, backend, check=False, timeout=30)
    assert (job.returncode, job.stderr) == (status, f"dpt-launch: rank 1 {how}\n")


def test_a_failure_before_connecting(script, backend):
    program = script("""
if rank == 1:
    sys.exit(7)
import collectives
collectives.init().barrier()
""")
    assert jobs.run([program], 2, backend, check=False, timeout=30).returncode == 7


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.killpg, signal.SIGINT, 130),  # as Ctrl-C does
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
)
def test_no_worker_outlives_the_launcher(send, number, status, script, start, backend):
    program = script("""
import collectives
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
collectives.init().barrier()
print(os.getpid())
time.sleep(60)
""")
    launcher = start(
        [program],
        2,
        backend,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    workers = [os.pidfd_open(int(launcher.stdout.readline().split()[-1])) for _ in range(2)]
    send(launcher.pid, number)
    assert launcher.wait(20) == status
    for worker in workers:
        assert select.select([worker], [], [], 10)[0], "a worker is still running"
        os.close(worker)


def test_a_hangup_under_nohup_changes_nothing(script, start):
    program = script("print('ready'); sys.stdin.read(); time.sleep(0.2); print('done')")
    launcher = start(
        [program],
        1,
        "shm",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    )
    assert launcher.stdout.readline() == b"ready\n"
    launcher.send_signal(signal.SIGHUP)
    assert launcher.communicate(timeout=30)[0] == b"done\n"
    assert launcher.returncode == 0
