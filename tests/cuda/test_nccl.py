"""Collectives on GPU arrays, between real processes. The cases are in `nccl_cases.py`."""

from pathlib import Path

import pytest

from tests import jobs
from tests.collectives import cases
from tests.cuda.machines import REAL, STANDIN, STUBBED

START = """
import os, sys, time, cupy, collectives
from collectives.nccl.group import NcclGroup
host = collectives.init()
host.barrier()
os.environ.update(word.split("=") for word in sys.argv[1:])  # limits that a slow start would pass
comm = NcclGroup(host)
array, stream = cupy.ones(4), cupy.cuda.get_current_stream()
"""
LONELY_WAIT = """
if comm.rank == 0:
    comm.queue_all_reduce(array, stream)
    comm.watch(stream.record(), "the gradients")
    stream.synchronize()
    comm.barrier()
    print("carried on")
"""


def on_gpu(*values):
    return pytest.param(REAL, *values, marks=pytest.mark.gpu)


def run(tmp_path, source, env, way="shm", arguments=()):
    (tmp_path / "program.py").write_text(source)
    return jobs.run([tmp_path / "program.py", *arguments], 2, way, env, check=False, timeout=90)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "way", "workers"),
    [(STANDIN, "shm", 1), (STANDIN, "shm", 3), (STANDIN, "mpiexec", 2), on_gpu("shm", 2)],
)
def test_collectives(machine, way, workers, tmp_path):
    program = Path(__file__).with_name("nccl_cases.py")
    # A real CuPy first compiles a kernel for each type and op.
    job = jobs.run([program], workers, way, machine.env(), timeout=280, cwd=tmp_path)
    cases.check_reports(tmp_path, "nccl", workers)
    assert "dpt:" not in job.stderr


@pytest.mark.slow
def test_cupy_takes_every_call_of_the_collectives(tmp_path):
    source = """
import runpy, cupy, tests.cuda.stubbed.plugin
runpy.run_module("tests.cuda.nccl_cases", run_name="__main__")
"""
    (tmp_path / "program.py").write_text(source)
    jobs.run([tmp_path / "program.py"], 2, env=STUBBED.env(), cwd=tmp_path)
    cases.check_reports(tmp_path, "nccl", 2)


@pytest.mark.parametrize(("machine", "way"), [(STANDIN, "shm"), on_gpu("shm")])
def test_a_stall_is_reported_and_then_ends_the_job(machine, way, tmp_path):
    # A real start takes seconds, and is under the same limit.
    limit = 30 if machine.is_real else 2
    limits = [f"DPT_TIMEOUT={limit}", "DPT_STALL_WARNING=0.5"]
    job = run(tmp_path, START + LONELY_WAIT + "else: time.sleep(100)", machine.env(), way, limits)
    assert job.returncode == 1 and "carried on" not in job.stdout
    assert "s for its peers in the gradients" in job.stderr
    assert "Gave up on the gradients" in job.stderr and f"DPT_TIMEOUT, is {limit} s" in job.stderr


@pytest.mark.parametrize(("way", "leave"), [("shm", "os._exit(0)"), ("mpiexec", "pass")])
def test_a_departed_peer_ends_the_job(way, leave, tmp_path):
    job = run(tmp_path, START + LONELY_WAIT + f"else: {leave}", STANDIN.env(), way)
    assert job.returncode and "carried on" not in job.stdout
    assert "Rank 1 left the job while this GPU waits for it in the gradients" in job.stderr


@pytest.mark.slow
def test_a_step_is_watched_before_it_waits_for_its_gpu(tmp_path):
    source = """
import os, numpy, dpt
from collectives.nccl.group import NcclGroup
dpt.distributed.barrier()
if dpt.distributed.get_rank() == 1:
    NcclGroup.queue_all_reduce = lambda *_: os._exit(0)
dpt.data_parallel(lambda x: dpt.linalg.svd(x.T @ x))(numpy.ones((4, 2)))
"""
    job = run(tmp_path, source, STANDIN.env(DPT_DEVICE="gpu"), "nccl")
    assert "Rank 1 left the job while this GPU waits for it in a step" in job.stderr


def test_an_error_in_nccl_ends_the_job(tmp_path):
    env = STANDIN.env(STANDIN_GPUS=1, DPT_SHARE_GPU=1)
    job = run(tmp_path, START + LONELY_WAIT + "else: comm._comm.abort(); time.sleep(100)", env)
    assert job.returncode == 1
    assert "NCCL failed in the gradients (NCCL_ERROR_REMOTE_ERROR" in job.stderr


def with_query(answer):
    """A program in which rank 0's GPU answers so when it is asked whether work is done."""
    return (
        START
        + f"""
import ctypes
if comm.rank == 0:
    cupy.cuda.runtime.eventQuery = lambda event: {answer}
    comm.watch(stream.record(), "the gradients")
time.sleep(100)
"""
    )


@pytest.mark.parametrize("machine", [STANDIN, pytest.param(STUBBED, marks=pytest.mark.slow)])
def test_a_fault_of_the_gpu_is_not_blamed_on_the_peers(machine, tmp_path):
    job = run(tmp_path, with_query(700), machine.env())
    assert job.returncode == 1
    assert "GPU failed in or before the gradients (cudaErrorIllegalAddress" in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "words"),
    [
        ("time.sleep(100)", "Gave up on the gradients"),
        ("ctypes.PyDLL(None).sleep(100)", "in _has_ended"),  # as CuPy's, it holds the interpreter
    ],
)
def test_the_limit_holds_although_a_call_of_cuda_hangs(hang, words, tmp_path):
    job = run(tmp_path, with_query(hang), STANDIN.env(), arguments=["DPT_TIMEOUT=2"])
    assert job.returncode and words in job.stderr


@pytest.mark.slow
def test_time_spent_suspended_does_not_count(tmp_path):
    source = f"""{START}
import signal, subprocess
comm.barrier()
if comm.rank == 0:
    comm.queue_all_reduce(array, stream)
    comm.watch(stream.record(), "the gradients")
subprocess.Popen(["sh", "-c", f"sleep 10; kill -CONT {{os.getpid()}}"])
os.kill(os.getpid(), signal.SIGSTOP)
if comm.rank == 1:
    comm.queue_all_reduce(array, stream)
    comm.watch(stream.record(), "the gradients")
print(array.get())
"""
    job = run(tmp_path, source, STANDIN.env(), arguments=["DPT_TIMEOUT=3"])
    assert job.returncode == 0 and job.stdout.count("[2. 2. 2. 2.]") == 2, job.stderr


def test_a_rank_that_finishes_first_still_does_its_part(tmp_path):
    source = (
        START + "comm.all_reduce(array)\nif comm.rank == 0: time.sleep(0.2); print(array.get())"
    )
    job = run(tmp_path, source, STANDIN.env())
    assert (job.returncode, job.stdout, job.stderr) == (0, "[2. 2. 2. 2.]\n", "")


@pytest.mark.parametrize(
    ("variables", "first_line", "words"),
    [
        ({"STANDIN_NCCL": 0}, "", ["NCCL library was not found", "dpt-toolkit[cuda13]"]),
        ({}, "from collectives import gpus; gpus.select(0)", ["Duplicate GPU", "its own GPU"]),
    ],
)
def test_a_failed_start_names_the_fix(variables, first_line, words, tmp_path):
    job = run(tmp_path, first_line + START, STANDIN.env(**variables))
    assert job.returncode == 1
    assert all(word in job.stderr for word in ["GpuError", *words]), job.stderr
