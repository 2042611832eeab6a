"""Peers here never finish, so a job that ends at all was ended by the launcher."""

import os
import resource
import signal
import subprocess

import psutil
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
    ("way", "ending", "status"),
    [
        ("shm", "{}['lost']", 1),
        ("mpi", "sys.exit(7)", 7),
        ("mpiexec", "collectives.init(); {}['lost']", None),
    ],
)
def test_a_thread_cannot_keep_a_failed_worker_alive(way, ending, status, script):
    program = script(f"""
import threading, collectives
collectives.health.exits._LIMIT_SECONDS = 0.1
if rank == 1:
    threading.Thread(target=time.sleep, args=[600]).start()
    {ending}
collectives.init().barrier()
""")
    job = jobs.run([program], 2, way, check=False, timeout=30)
    assert job.returncode == status if status else job.returncode > 0
    assert "has kept it from exiting" in job.stderr


def test_more_ranks_than_the_soft_limit_on_files_allows(script):
    limits = 20, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    program = script("print('ran')")
    job = jobs.run(
        [program], 4, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    )
    assert job.stdout.count("ran\n") == 4


FAMILY = """
import subprocess
from multiprocessing import shared_memory
import collectives
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
comm = collectives.init()
memory = shared_memory.SharedMemory(create=True, size=1)
subprocess.Popen(["sh", "-c", "sleep 600; true"])
subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)  # a daemon
comm.barrier()
print(memory.name)
if rank == 0:
    exec(input())
time.sleep(600)
"""


def interrupt(times):
    return lambda job: [os.killpg(job.pid, signal.SIGINT) for _ in range(times)]


def crash(job):
    job.stdin.write(b"os._exit(3)\n")
    job.stdin.flush()


@pytest.mark.parametrize(
    ("end", "status"),
    [(interrupt(3), 130), (subprocess.Popen.kill, -9), (crash, 3)],
    ids=["ctrl-c", "sigkill", "crash"],
)
def test_nothing_outlives_the_job(end, status, script, start, backend):
    launcher = start(
        [script(FAMILY)],
        2,
        backend,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    memories = [launcher.stdout.readline().split()[-1].decode() for _ in range(2)]
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) >= 2 * 5
    jobs.await_status(family, psutil.STATUS_SLEEPING)  # so the resource trackers have started
    mapped = {part.path for process in family for part in process.memory_maps()}
    assert {f"/dev/shm/{name}" for name in memories} <= mapped
    end(launcher)
    assert launcher.wait(20) == status
    jobs.await_end(family, seconds=20 if status < 0 else 0)
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]


def test_ctrl_c_interrupts_each_worker_once_and_shows_one_traceback(script, start, backend):
    program = script("""
try:
    print("ready"); time.sleep(600)
finally:
    time.sleep(0.2)
    print("tidied")
""")
    launcher = start(
        ["--max-restarts", 1, program],
        2,
        backend,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    for _ in range(2):
        launcher.stdout.readline()
    for worker in psutil.Process(launcher.pid).children(recursive=True):
        jobs.await_status([worker], psutil.STATUS_SLEEPING)
    interrupt(1)(launcher)
    output, errors = launcher.communicate(timeout=30)
    assert launcher.returncode == 130
    assert sorted(output.splitlines()) == [b"[rank 1] tidied", b"tidied"]
    assert errors.count(b"KeyboardInterrupt") == 1


def test_restarts(script, backend):
    program = script("""
count = int(os.environ["DPT_RESTART_COUNT"])
if rank == 1 and count < 2:
    sys.exit(5 + count)
import collectives
print(collectives.init().all_gather_object(count))
""")
    job = jobs.run(["--max-restarts", 3, program], 2, backend)
    assert sorted(job.stdout.splitlines()) == ["[2, 2]", "[rank 1] [2, 2]"]
    assert job.stderr.splitlines() == [
        "dpt-launch: rank 1 exited with status 5",
        "dpt-launch: restart 1 of 3",
        "dpt-launch: rank 1 exited with status 6",
        "dpt-launch: restart 2 of 3",
    ]


def test_restarts_run_out(script):
    program = script("sys.exit(5 + int(os.environ['DPT_RESTART_COUNT']))")
    assert jobs.run(["--max-restarts", 1, program], check=False).returncode == 6


def test_a_process_that_the_launcher_inherited_is_spared(script):
    arguments, _ = jobs.command([script("")], 1, "shm")
    shell = ["sh", "-c", 'exec 3<&0; cat <&3 & exec "$@"', "sh", *arguments]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        assert launcher.wait(30) == 0
        assert launcher.communicate(b"still here")[0] == b"still here"
