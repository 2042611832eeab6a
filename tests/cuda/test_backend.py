"""Runs the `*_cases.py` files in jobs, on the stand-in and on a real GPU.

Every kernel that the stand-in was given is then compiled by NVIDIA's own compiler.
"""

import json
from pathlib import Path

import pytest

from tests import jobs
from tests.cuda.machines import MACHINES

HERE = Path(__file__).parent
ARCHITECTURE = "sm_90"


def compile_for_real(source, options):
    """With the options that CuPy adds."""
    cupy = pytest.importorskip("cupy", reason="the test-cuda extra is not installed")
    from cuda import pathfinder
    from cupy.cuda import nvrtc

    own = Path(cupy.__file__).parent / "_core/include"
    folders = [pathfinder.find_nvidia_header_directory("cudart"), own / "cupy/_cccl/libcudacxx"]
    added = ["-ftz=true", "--device-as-default-execution-space", f"-arch={ARCHITECTURE}"]
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*options, *added, *(f"-I{x}" for x in folders)])
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def run_cases(name, machine, folder, workers=1, backend="nccl", selection="cases"):
    variables = {"DPT_DEVICE": "gpu", "STANDIN_SOURCES": folder, "STANDIN_GPU_BYTES": 2**27}
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, HERE / name]
    jobs.run(arguments, workers, backend, machine.env(**variables), timeout=600)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        pytest.param("kernel_cases.py", 1, marks=pytest.mark.slow),
        pytest.param("step_cases.py", 1, marks=pytest.mark.slow),
        ("lifetime_cases.py", 1),
        pytest.param("training_cases.py", 2, marks=pytest.mark.slow),
    ],
)
def test_cases_pass_and_their_kernels_compile(name, workers, machine, tmp_path):
    run_cases(name, machine, tmp_path, workers)
    sources = sorted(tmp_path.glob("*.cu"))
    assert sources or machine.is_real
    for path in sources:
        options = json.loads(path.with_suffix(".json").read_text())
        assert compile_for_real(path.read_text(), options).startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("backend", jobs.LAUNCHED)
def test_host_backends_carry_gpu_steps(backend, machine, tmp_path):
    run_cases("training_cases.py", machine, tmp_path, 2, backend, "paddle or bad_label")


def test_the_real_compiler_refuses_what_only_a_host_could_run():
    with pytest.raises(AssertionError, match="__builtin_ia32_pause"):
        compile_for_real('extern "C" __global__ void kernel() { __builtin_ia32_pause(); }', [])
