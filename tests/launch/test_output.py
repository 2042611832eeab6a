import os
import pty
import select
import subprocess
from pathlib import Path

import pytest

from tests import jobs


def read_until(descriptor, *wanted):
    seen = b""
    while not all(text in seen for text in wanted):
        assert select.select([descriptor], [], [], 30)[0], seen
        data = os.read(descriptor, 2**16)
        assert data, seen
        seen += data
    return seen


@pytest.mark.any_mpi
def test_rank_0_has_the_terminal(script, start, backend):
    program = script("""
print("terminals:", *map(os.isatty, range(3)))
print("read:", repr(sys.stdin.read() if rank else input("name? ")))
""")
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    # Opening the terminal by name, as the leader of a new session, makes it the controlling one.
    launcher = start(
        [program],
        2,
        backend,
        start_new_session=True,
        preexec_fn=lambda: os.close(os.open(os.ttyname(0), os.O_RDWR)),
        **streams,
    )
    seen = read_until(keyboard, b"name? ", b"[rank 1] read: ''\r\n")
    assert b"True True True" in seen
    assert b"[rank 1] terminals: False False False\r\n" in seen
    os.write(keyboard, b"Ada\n")
    read_until(keyboard, b"'Ada'")
    assert launcher.wait(30) == 0
    os.close(keyboard)
    os.close(terminal)


def test_piped_input_goes_to_rank_0(script, backend):
    program = script("time.sleep(0.2 * (rank == 0)); print(len(sys.stdin.read()))")
    job = jobs.run([program], 2, backend, input="x" * 1_000_000)
    assert sorted(job.stdout.splitlines()) == ["1000000", "[rank 1] 0"]


def test_input_from_a_file_goes_on_where_the_caller_stopped(script, backend, tmp_path):
    (tmp_path / "input").write_text("header\nbody\n")
    with open("input", "rb", buffering=0) as file:
        file.readline()
        assert jobs.run([script("print(input())")], 1, backend, stdin=file).stdout == "body\n"


def test_long_lines_arrive_whole_although_a_rank_crashes(script, backend):
    program = script("""
import collectives
for number in range(1000):
    print(number, str(rank) * (100_000 if number == 500 else 5000))
print("unfinished", rank, end="", file=sys.stderr)
collectives.init().barrier()
if rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(600)
""")
    job = jobs.run([program], 4, backend, check=False, timeout=60)
    assert job.returncode == 137
    lines = job.stdout.splitlines()
    assert len(lines) == 4000
    for rank in range(4):
        tag, digit = f"[rank {rank}] " if rank else "", str(rank)
        expected = [f"{tag}{n} {digit * (100_000 if n == 500 else 5000)}" for n in range(1000)]
        arrived_whole = [line for line in lines if line.endswith(digit)] == expected
        assert arrived_whole
        assert f"{tag}unfinished {rank}" in job.stderr.splitlines()


@pytest.mark.any_mpi
def test_the_failed_ranks_traceback_comes_last(script, start, backend):
    program = script("""
import atexit, collectives
comm = collectives.init()
comm.barrier()
if rank == 1:
    atexit.register(time.sleep, 0.2)
    raise ValueError("the cause")
if rank == 0:
    comm.barrier()
while True:
    print("chatter")
    time.sleep(0.01)
""")
    launcher = start([program], 3, backend, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = launcher.communicate(timeout=30)[0].decode()
    assert launcher.returncode == output.count("Traceback") == 1
    assert "chatter" not in output.partition("Traceback")[2]
    assert output.splitlines()[-2:] == [
        "[rank 1] ValueError: the cause",
        "dpt-launch: rank 1 exited with status 1",
    ]


def test_a_handled_traceback_shows_while_the_job_runs(script, start):
    program = script("""
import traceback
try:
    {}["handled"]
except KeyError:
    traceback.print_exc()
time.sleep(600)
""")
    launcher = start([program], 1, "shm", stderr=subprocess.PIPE)
    read_until(launcher.stderr.fileno(), b"KeyError: 'handled'\n")


LONG_WINDED = "for _ in range(500): print('a line of output' * 100)\n"


@pytest.mark.parametrize(
    ("workers", "errors", "status"), [(2, subprocess.PIPE, 0), (1, subprocess.STDOUT, 7)]
)
def test_the_job_outlives_its_reader(workers, errors, status, script, start):
    program = script(f"{LONG_WINDED}sys.exit({status})")
    launcher = start([program], workers, "shm", stdout=subprocess.PIPE, stderr=errors)
    launcher.stdout.readline()
    launcher.stdout.close()
    assert launcher.wait(30) == status
    assert not (launcher.stderr and launcher.stderr.read())


def test_the_job_outlives_a_full_disk_under_its_output(script, start):
    with open("/dev/full", "w") as full:
        launcher = start([script(LONG_WINDED)], 1, "shm", stdout=full, stderr=subprocess.PIPE)
    errors = launcher.communicate(timeout=30)[1]
    assert errors == b"dpt-launch: some output is lost: No space left on device\n"
    assert launcher.returncode == 0


def test_a_traceback_that_all_ranks_share_is_shown_once(script):
    program = script("""
import atexit, collectives, numpy
comm = collectives.init()
atexit.register(comm.barrier)
comm.all_reduce(numpy.zeros(4 + rank, "float32"))
""")
    job = jobs.run([program], 2, check=False)
    assert job.returncode == 1
    assert job.stderr.count("Traceback") == 1
    assert "rank 0: all_reduce(float32[4], sum)" in job.stderr
    assert "rank 1: all_reduce(float32[5], sum)" in job.stderr


def test_each_rank_has_a_log_that_grows_with_each_run(script):
    program = script("print('out', rank); time.sleep(0.05); print('error', file=sys.stderr)")
    for backend in jobs.LAUNCHED:
        job = jobs.run(["--log-dir", "my logs/new", program], 2, backend)
        assert sorted(job.stdout.splitlines()) == ["[rank 1] out 1", "out 0"]
    for rank in range(2):
        lines = Path(f"my logs/new/rank-{rank}.log").read_text().splitlines()
        assert sorted(lines) == ["error"] * 2 + [f"out {rank}"] * 2


def test_a_log_that_cannot_be_written(script):
    program = script("print('trained')")
    job = jobs.run(["--log-dir", "program.py/logs", program], check=False)
    assert (job.returncode, job.stdout) == (1, "")
    assert job.stderr == "dpt-launch: [Errno 20] Not a directory: 'program.py/logs'\n"
    Path("rank-0.log").symlink_to("/dev/full")
    job = jobs.run(["--log-dir", ".", program])
    assert job.stdout == "trained\n"
    assert "No space left" in job.stderr


def test_a_breakpoint_on_any_rank_has_the_terminal(script, start, backend):
    Path("launch.py").write_text("raise SystemExit('the debugger imported this')")
    program = script("""
import collectives
answer = 40 + rank
breakpoint()
collectives.init().barrier()
if rank == 1:
    breakpoint()
time.sleep(600)
""")
    keyboard, terminal = pty.openpty()
    launcher = start(
        [program], 2, backend, **dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    )
    asked = []
    for _ in range(2):
        asked.append(rank := int(read_until(keyboard, b"(Pdb) [rank ", b"] ").split()[-1][:1]))
        os.write(keyboard, b"answer * 1000\n")
        assert f"\n{40 + rank}000".encode() in read_until(keyboard, b"(Pdb) [rank %d] " % rank)
        os.write(keyboard, b"continue\n")
    assert sorted(asked) == [0, 1]
    read_until(keyboard, b"(Pdb) [rank 1] ")
    os.write(keyboard, b"quit\n")
    assert launcher.wait(30) == 1
    os.close(keyboard)
    os.close(terminal)
