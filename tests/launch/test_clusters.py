"""Jobs on two hosts. The launcher runs on the first."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests import jobs
from tests.cuda.machines import STANDIN
from tests.two_hosts import FIRST, HOSTS, SECOND, UNUSED_ADDRESS, two_hosts

AWKWARD = ["two words", "", ":", "$HOME", 'it\'s "so"', "-n", "*;\n"]


@pytest.fixture
def cluster():
    with two_hosts() as cluster:
        yield cluster


def launch(*arguments, hosts=f"{FIRST}:1,{SECOND}:1"):
    return [jobs.BIN / "dpt-launch", "--hosts", hosts, *arguments]


def start(cluster, *arguments):
    """The process to wait for, and psutil's launcher within it."""
    command = cluster.command(launch(*arguments))
    job = subprocess.Popen(command, env=cluster.variables(), stdout=subprocess.PIPE, text=True)
    assert all("ready" in job.stdout.readline() for _ in HOSTS)
    return job, next(p for p in cluster.processes(FIRST) if p.ppid() == job.pid)


def await_empty(cluster):
    jobs.await_end([process for host in HOSTS for process in cluster.processes(host)])


@pytest.mark.any_mpi
def test_a_job_reaches_both_hosts_and_ends_with_the_failed_ranks_traceback(cluster, script):
    program = script("""
import collectives, json, socket
names = ["ODD", "DISPLAY", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
place = [socket.gethostname(), *map(os.environ.get, names), len(sys.stdin.read())]
print(json.dumps([os.getcwd(), sys.argv[1:], place]))
for _ in range(20):
    print(str(rank) * 100_000)
comm = collectives.init()
comm.barrier()
if rank == 1:
    raise ValueError("the cause")
comm.barrier()
""")
    odd = "".join(AWKWARD)
    command = launch("--log-dir", "logs", program, *AWKWARD, hosts=f"{SECOND}:2,{FIRST}:1")
    job = cluster.run(command, {"ODD": odd, "DISPLAY": ":7"}, check=False, input="x" * 100_000)
    assert job.returncode == 1
    assert job.stderr.count("Traceback") == 1
    assert job.stderr.splitlines()[-2:] == [
        "[rank 1] ValueError: the cause",
        f"dpt-launch: rank 1 on {SECOND} exited with status 1",
    ]
    places = [
        [SECOND, odd, None, "0", "2", 100_000],
        [SECOND, odd, None, "1", "2", 0],
        [FIRST, odd, ":7", "0", "1", 0],
    ]
    for rank, place in enumerate(places):
        first_line = Path(f"logs/rank-{rank}.log").read_text().partition("\n")[0]
        assert json.loads(first_line) == [os.getcwd(), AWKWARD, place]
        whole = f"[rank {rank}] " * (rank > 0) + str(rank) * 100_000
        assert job.stdout.splitlines().count(whole) == 20
    await_empty(cluster)


@pytest.mark.any_mpi
def test_a_restart_resumes_and_sigterm_saves_first(cluster, script):
    program = script("""
import numpy as np, dpt
model, progress = dpt.nn.Linear(2, 1), {"steps": 0}
optimizer = dpt.optimizer.SGD(0.1, parameters=model.parameters())
checkpointer = dpt.Checkpointer("run", model=model, progress=progress)

@dpt.data_parallel
def step(x):
    model(x).mean().backward()
    optimizer.step()
    optimizer.clear_grad()

is_resumed = checkpointer.restore()
while True:
    step(np.ones((4, 2), "float32"))
    progress["steps"] += 1
    checkpointer.save_if_signalled()
    if not is_resumed:
        checkpointer.save()
        os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(600)
    if progress["steps"] == 2:
        print("ready")
""")
    job, launcher = start(cluster, "--max-restarts", 1, "--grace-period", 6, program)
    before = set(os.listdir("run"))
    launcher.terminate()
    job.communicate(timeout=60)
    assert job.returncode == 143
    assert len(set(os.listdir("run")) - before) == 1


def test_nothing_outlives_a_killed_launcher(cluster, script):
    program = script("""
import subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)
print("ready"); time.sleep(600)
""")
    job, launcher = start(cluster, program)
    assert "sleep" in [process.name() for process in cluster.processes(SECOND)]
    launcher.kill()
    await_empty(cluster)
    job.communicate(timeout=30)


def test_hosts_that_cannot_be_reached(cluster):
    job = cluster.run(launch("-m", "train", hosts=f"{FIRST},{UNUSED_ADDRESS}"), check=False)
    assert job.returncode == 1
    assert job.stderr.startswith(f"dpt-launch: host {UNUSED_ADDRESS} could not start dpt")
    assert "No route to host" in job.stderr
    cluster.login_server(SECOND).suspend()
    job = cluster.run(launch("-m", "train", hosts=SECOND), {"DPT_HOST_TIMEOUT": "0.3"}, check=False)
    assert job.stderr.startswith(f"dpt-launch: host {SECOND} did not answer for 0.3 s")
    jobs.await_end(cluster.processes(FIRST))


def test_min_workers_leaves_out_a_host_that_cannot_be_reached(cluster, script):
    program, hosts = script("print(os.environ['WORLD_SIZE'])"), f"{UNUSED_ADDRESS}:2,{FIRST}:1"
    job = cluster.run(launch("--min-workers", 1, program, hosts=hosts))
    assert job.stdout == "1\n" and f"left out: host {UNUSED_ADDRESS}" in job.stderr
    job = cluster.run(launch("--min-workers", 2, program, hosts=hosts), check=False)
    assert job.returncode == 1 and "the hosts that answer have room for 1" in job.stderr


@pytest.mark.slow
def test_sigusr2_reads_the_host_file_again(cluster, script):
    program = script("""
import socket
if rank == 0:
    print(socket.gethostname(), os.environ["WORLD_SIZE"])
time.sleep(600)
""")
    (hosts := Path("hosts")).write_text(f"{SECOND}:1")
    command = cluster.command([jobs.BIN / "dpt-launch", "--hostfile", hosts, program])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=cluster.variables(), **pipes) as job:
        try:
            assert job.stdout.readline() == f"{SECOND} 1\n"
            launcher = next(p for p in cluster.processes(FIRST) if p.ppid() == job.pid)
            for text, expected in [
                ("a slip: here", "dpt-launch: ignoring SIGUSR2: hosts, line 1"),
                (f"{FIRST}:2\n{SECOND}:1", f"{SECOND} 3"),  # rank 0 stays where the folder is
                (f"{UNUSED_ADDRESS}:1", f"{SECOND} 3"),
                (f"{FIRST}:1", f"{FIRST} 1"),
            ]:
                hosts.write_text(text)
                launcher.send_signal(signal.SIGUSR2)
                lines = (x for x in job.stdout if re.match(r"host-|dpt-launch: ignoring", x))
                assert next(lines).startswith(expected)
        finally:
            job.kill()


def test_gpus_get_nccl_and_a_breakpoint_works_on_another_host(cluster, script):
    program = script("""
import collectives
comm = collectives.init()
if rank == 1:
    breakpoint()
""")
    variables = STANDIN.env(CUDA_VISIBLE_DEVICES="0,1")  # its NCCL cannot leave a host
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"comm.backend, comm._host.backend, comm.local_size\ncontinue\n")
    job = cluster.run(launch("--device", "gpu", program, hosts=SECOND), variables, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert "(Pdb) [rank 1] ('nccl', 'mpi', 2)" in job.stdout
