"""Runs the `*_cases.py` files in jobs: on the stand-in and on a real GPU for their values, and on
CuPy over a stubbed driver for their calls, where NVIDIA's own compiler builds every kernel.
"""

import textwrap

import pytest

from tests import jobs
from tests.cuda.machines import HERE, MACHINES, STUBBED

CASES = [
    pytest.param("kernel_cases.py", 1, marks=pytest.mark.slow),
    pytest.param("loop_cases.py", 1, marks=pytest.mark.slow),
    pytest.param("written_cases.py", 1, marks=pytest.mark.slow),
    pytest.param("step_cases.py", 1, marks=pytest.mark.slow),
    ("lifetime_cases.py", 1),
    pytest.param("training_cases.py", 2, marks=pytest.mark.slow),
]


def run_cases(path, machine, workers=1, backend="nccl", selection="cases", **options):
    variables = machine.env(DPT_DEVICE="gpu", STANDIN_GPU_BYTES=2**27)
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, HERE / path]
    arguments += ["-p", "tests.cuda.stubbed.plugin"] if machine is STUBBED else []
    return jobs.run(arguments, workers, backend, variables, timeout=600, **options)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "machine", [*MACHINES, pytest.param(STUBBED, id="stubbed", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("name", "workers"), CASES)
def test_cases_pass(name, workers, machine):
    run_cases(name, machine, workers)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("backend", jobs.LAUNCHED)
def test_host_backends_carry_gpu_steps(backend, machine):
    run_cases("training_cases.py", machine, 2, backend, "paddle or bad_label")


@pytest.mark.slow
def test_the_stubbed_driver_fails_all_but_wrong_values(tmp_path):
    source = """
        import cupy, pytest

        def captured(call):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                x = cupy.ones(3)
                stream.begin_capture()
                call(x)
                stream.end_capture()

        def kernel(body):
            return cupy.RawKernel('extern "C" __global__ void f() {%s}' % body, "f")

        def on_another_stream(x):
            with cupy.cuda.Stream.null:
                x + 1

        def test_legal(): captured(lambda x: (x + 1, kernel("")((1,), (1,), ())))
        def test_value(): assert cupy.ones(3).sum() == 3
        def test_wait(): captured(cupy.sort)
        def test_stream(): captured(on_another_stream)
        def test_threads(): kernel("")((1,), (1025,), ())
        def test_host_code(): kernel("__builtin_ia32_pause();").compile()
        def test_keyword(): cupy.max(cupy.ones(3), initial=0)
        @pytest.mark.computes_nothing
        def test_strict(): assert cupy.asarray([1]).tolist() == [2]
    """
    (path := tmp_path / "wrong_cases.py").write_text(textwrap.dedent(source))
    assert run_cases(path, STUBBED, check=False).stdout.startswith(".sFFFFFF ")
