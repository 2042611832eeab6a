"""--device, and the nccl backend under each way to start it, on the stand-in for CuPy."""

import pytest

from tests import jobs
from tests.cuda.machines import STANDIN

TWO_CARDS = {"CUDA_VISIBLE_DEVICES": "1,3"}
NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}


def plan(*flags, **variables):
    launcher = ["-m", "launch", "--dry-run", *flags, "-m", "train"]
    return jobs.run(launcher, 1, "cpu_num", STANDIN.env(**variables), check=False)


@pytest.mark.parametrize(
    ("flags", "variables", "backend", "devices"),
    [
        ([], TWO_CARDS, "shm", ["cpu"]),
        (["--device", "gpu"], TWO_CARDS, "nccl", ["gpu:0", "gpu:1"]),
        (["--backend", "mpi"], TWO_CARDS | {"DPT_DEVICE": "auto"}, "mpi", ["gpu:0", "gpu:1"]),
        (["--device", "auto"], NO_CARD, "shm", ["cpu"]),
        (["--device", "gpu", "-n", 3], TWO_CARDS | {"DPT_SHARE_GPU": 1}, "nccl", ["gpu:0"] * 3),
    ],
)
def test_the_device_sets_the_count_and_the_backend(flags, variables, backend, devices):
    lines = plan(*flags, **variables).stdout.splitlines()
    assert f"backend   {backend}" in lines
    assert [line.split(", ")[1] for line in lines if line.startswith("rank")] == devices


@pytest.mark.parametrize(
    ("flags", "variables", "remedy"),
    [
        (["--device", "gpu"], NO_CARD, "CUDA_VISIBLE_DEVICES=''"),
        (["--device", "gpu", "-n", 3], TWO_CARDS, "Pass -n 2"),
        (["--backend", "nccl"], TWO_CARDS, "Pass --device gpu"),
        ([], {"DPT_DEVICE": "tpu"}, "DPT_DEVICE must be one of auto, cpu, gpu"),
    ],
)
def test_refusals(flags, variables, remedy):
    job = plan(*flags, **variables)
    assert (job.returncode, job.stdout) == (2, "")
    assert remedy in job.stderr


@pytest.mark.parametrize(("way", "host"), [("shm", "shm"), ("mpiexec", "mpi")])
def test_nccl_is_the_default_on_gpus(way, host, script):
    program = script("""
import collectives, cupy
comm = collectives.init()
total = cupy.full(3, rank + 1.0)
comm.all_reduce(total)
sys.stdout.write(f"{comm.backend} on {comm._host.backend}: {total.get().tolist()}\\n")
""")
    variables = STANDIN.env(DPT_DEVICE="gpu", **TWO_CARDS)
    if way == "shm":  # with no --backend
        job = jobs.run(["-m", "launch", program], 1, "cpu_num", variables)
    else:
        job = jobs.run([program], 2, way, variables)
    assert job.stdout.count(f"nccl on {host}: [3.0, 3.0, 3.0]") == 2
