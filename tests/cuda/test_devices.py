"""Choosing a device: mistakes, and one that another package provides."""

import textwrap

import pytest

import dpt
from tests import jobs
from tests.cuda.machines import STANDIN

SCRIPT = "import dpt; print(dpt.set_device('gpu'), dpt.ones([2]).sum().item())"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STANDIN_GPUS": "no-driver"}, "No NVIDIA driver was found. Install one"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "No GPU is visible with CUDA_VISIBLE_DEVICES=''"),
    ],
)
def test_asking_for_a_gpu_never_falls_back(variables, message):
    job = jobs.run(["-c", SCRIPT], 1, "cpu_num", STANDIN.env(**variables), check=False)
    assert (job.returncode, job.stdout) == (1, "")
    assert message in job.stderr


def test_each_launched_worker_gets_its_own_gpu(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    output = jobs.run([tmp_path / "job.py"], 2, env=STANDIN.env()).stdout
    assert "gpu:0 2.0" in output and "gpu:1 2.0" in output


def test_a_failed_check_that_nobody_read_fails_the_job():
    script = "import dpt, numpy; dpt.data_parallel(dpt.nn.functional.one_hot)(numpy.array([4]), 3)"
    job = jobs.run(["-c", script], 1, "cpu_num", STANDIN.env(DPT_DEVICE="gpu"), check=False)
    assert job.returncode == 1
    assert "Label 4 is out of range" in job.stderr


def test_graphs_are_destroyed_before_a_communicator_closes():
    """NCCL would block until they are. It closes in an exit handler, as this one does."""
    script = """
        import atexit, gc, cupy, dpt, numpy
        step = dpt.data_parallel(lambda x: x + x)
        step(numpy.ones(2))
        def count():
            print(sum(type(x) is cupy.cuda.Graph for x in gc.get_objects()))
        atexit.register(count)
        step(numpy.ones(1))
        count()
    """
    job = jobs.run(["-c", textwrap.dedent(script)], 1, "cpu_num", STANDIN.env(DPT_DEVICE="gpu"))
    assert job.stdout.split() == ["2", "0"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: dpt.set_device("cuda"), "no device 'cuda'; choose from 'cpu', 'gpu'"),
        (lambda: dpt.set_device("gpu:a"), "needs a number"),
        (lambda: dpt.CUDAPlace(-1), "negative"),
        (lambda: dpt.set_device(0), "Expected a place"),
        (
            lambda: dpt.static.CompiledProgram(dpt.static.Program()).with_data_parallel(
                places=[dpt.CUDAPlace(0), dpt.CUDAPlace(1)]
            ),
            "dpt-launch -n 2 --device gpu",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
    assert dpt.get_device() == "cpu"


@pytest.mark.slow
def test_another_package_adds_a_device_through_an_entry_point(tmp_path):
    """It has only what the interface asks for, and arrays that refuse to mix with NumPy's."""
    metadata = tmp_path / "other-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: other\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[dpt.devices]\nother = other:Other\n")
    source = """
        import cupy, dpt

        class Other(dpt.device.Device):
            xp = cupy

            def __init__(self, index):
                self.name = f"other:{index or 0}"

            def upload(self, array):
                return cupy.asarray(array)

            def download(self, array):
                return array.get()

            take = empty = "its own names are its own"
    """
    (tmp_path / "other.py").write_text(textwrap.dedent(source))
    (tmp_path / "job.py").write_text(
        "import dpt, cupy; from tests.compiler import cases\n"
        "assert dpt.set_device('other') == dpt.CustomPlace('other', 0)\n"
        "cases.check('masked tokens', **cases.SETTINGS['reduce'])\n"
        "assert cupy.standin.counts['launches'] > 100"
    )
    variables = STANDIN.env()
    variables["PYTHONPATH"] += f":{tmp_path}"
    jobs.run([tmp_path / "job.py"], 2, env=variables)
