"""Finding GPUs, and giving each worker its own."""

import json
import sys

import pytest

from collectives import gpus
from tests import jobs
from tests.cuda.machines import STANDIN

HYDRA = {"PMI_RANK": "5", "PMI_SIZE": "8"}
SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_ID": "0"}
SHM = {"DPT_SHM_ADDRESS": "unused", "DPT_RANK": "2", "DPT_WORLD_SIZE": "3"}
ONE_CARD = {"CUDA_VISIBLE_DEVICES": "3"}

# The variables, the argument of select, and its result or words of its error.
CHOICES = [
    ({}, None, 0),
    ({"LOCAL_RANK": "3"}, None, 0),
    ({}, 2, 2),
    ({}, 4, "no GPU 4: this process sees 4"),
    (SHM | {"SLURM_LOCALID": "0"}, None, 2),
    (SRUN | {"SLURM_LOCALID": "1"}, None, 1),
    (HYDRA | {"MPI_LOCALRANKID": "1", "SLURM_LOCALID": "0"}, None, 1),
    (HYDRA | {"PALS_LOCAL_RANKID": "1", "SLURM_LOCALID": "0"}, None, 1),
    (HYDRA | {"LOCAL_RANK": "3"}, None, 3),
    (HYDRA | {"PMI_RANK": "0"}, None, 0),
    ({"PMI_RANK": "2", "PMI_SIZE": "4", "SLURM_LOCALID": "0"}, None, 2),
    (SRUN | {"SLURM_LOCALID": "1"} | ONE_CARD, None, 0),
    (HYDRA | {"PALS_RANKID": "5"} | ONE_CARD, None, 0),
    (SHM | ONE_CARD, None, "at least 3 workers"),
    (SHM | {"SLURM_STEP_ID": "0"} | ONE_CARD, None, "DPT_SHARE_GPU=1"),
    (SHM | {"DPT_SHARE_GPU": "1"}, None, 0),
    ({"CUDA_VISIBLE_DEVICES": ""}, None, "CUDA_VISIBLE_DEVICES=''"),
    ({"STANDIN_GPUS": "0", "CUDA_VISIBLE_DEVICES": None}, None, "No GPU is visible. Check"),
    ({"STANDIN_GPUS": "no-driver"}, None, "No NVIDIA driver"),
    ({"STANDIN_GPUS": "old-driver"}, None, "CUDA 12.2, which is too old"),
]

PROGRAM = """
import json, os, sys
from collectives import gpus
assert not {"numpy", "cupy"} & set(sys.modules)
import cupy
for variables, index, _ in json.loads(sys.argv[1]):
    if os.fork() == 0:  # CUDA reads its variables once
        for name, value in variables.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
        try:
            result = gpus.select(index)
            assert result == cupy.cuda.Device().id == gpus.select()
            assert ("NCCL_HOSTID" in os.environ) == ("DPT_SHARE_GPU" in variables)
        except gpus.GpuError as error:
            result = str(error)
        print(json.dumps(result), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_each_worker_gets_its_card_or_the_reason_why_not():
    job = jobs.run(["-c", PROGRAM, json.dumps(CHOICES)], way="cpu_num", env=STANDIN.env())
    for (variables, _, expected), line in zip(CHOICES, job.stdout.splitlines(), strict=True):
        found = json.loads(line)
        assert expected in str(found) if isinstance(expected, str) else found == expected, variables


@pytest.mark.parametrize(
    "start",
    [
        pytest.param("", id="no variable"),
        pytest.param("os.environ['LOCAL_RANK'] = '0'; collectives.init()", id="connected"),
    ],
)
def test_mpi_says_which_worker_of_its_host_this_is(start):
    """Variables may be missing, or left from the batch script."""
    program = f"""
import os, sys
os.environ["SLURM_LOCALID"] = "0"
for name in ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"):
    os.environ.pop(name, None)
import collectives.gpus
{start}
gpu = collectives.gpus.select()
sys.stdout.write(f"{{collectives.init().rank}}:{{gpu}} ")
"""
    # MPICH then takes the even ranks for one host, and the odd ones for another.
    variables = STANDIN.env(MPIR_CVAR_NUM_CLIQUES=2, CUDA_VISIBLE_DEVICES="0,1")
    job = jobs.run(["-c", program], 3, "mpiexec", variables)
    assert sorted(job.stdout.split()) == ["0:0", "1:0", "2:1"]


def test_a_worker_gets_its_gpu_while_its_peers_wait_for_it(tmp_path):
    program = """
import os, time
from collectives import environment, gpus
if environment.membership().rank == 1:
    os.mkdir(f"gpu{gpus.select()}")
while not os.path.exists("gpu1"):
    time.sleep(0.01)
"""
    jobs.run(["-c", program], 2, "mpiexec", STANDIN.env(), cwd=tmp_path, timeout=30)


def test_workers_with_neither_mpi_nor_a_local_rank_are_told_what_to_set():
    program = "import sys; sys.modules['mpi4py.MPI'] = None; import dpt; dpt.set_device('gpu')"
    job = jobs.run(["-c", program], way="cpu_num", env=STANDIN.env(**HYDRA), check=False)
    assert "No MPI library" in job.stderr and "set LOCAL_RANK" in job.stderr


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gpus.GpuError, match=r"not installed.*dpt-toolkit\[cuda13\]"):
        gpus.count()
