"""CUDA kernels: that they build, what they are given, and, on a real GPU, what they compute."""

import shutil

import numpy as np
import pytest

import dpt
from dpt import settings
from dpt.cpp_extension import architecture
from tests import jobs
from tests.cpp_extension.declared import EXAMPLES, HERE, in_cpp, in_python
from tests.cuda.machines import MACHINES, REAL

needs_nvcc = pytest.mark.skipif(
    not shutil.which(settings.cuda_compiler()[0]), reason="there is no nvcc"
)


def in_cuda():
    sources = [HERE / "relu.cu", EXAMPLES / "relu2.cc"]
    return dpt.cpp_extension.load("both", sources, extra_cuda_cflags=["-DFLOOR=0"])


@needs_nvcc
def test_cuda_and_cpp_sources_link_into_one_library():
    ops = in_cuda()
    assert ops.relu2([-1.0, 2.0]).tolist() == [0, 2]
    with pytest.raises(NotImplementedError, match="cuda_relu has no CPU kernel"):
        ops.cuda_relu([1.0])


@needs_nvcc
@pytest.mark.parametrize(
    ("cards", "flags", "expected"),
    [
        ([90], [], ["-arch=sm_90"]),
        ([90, 80], ["-lcudart"], ["-arch=sm_80"]),
        ([91], [], ["-arch=sm_90"]),  # one that nvcc does not know
        ([], [], []),
        ([90], ["-arch", "sm_80"], []),
        ([90], ["-gencode=arch=compute_80,code=sm_80"], []),
    ],
)
def test_nvcc_builds_for_the_oldest_card(cards, flags, expected, monkeypatch):
    monkeypatch.setattr(architecture, "_capabilities", lambda: cards)
    assert architecture.architecture_flags(settings.cuda_compiler(), flags) == expected


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_kernel_may_use_what_its_card_has(machine, tmp_path):
    guard = "#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800\n#error too old\n#endif\n"
    (source := tmp_path / "new.cu").write_text(guard + (HERE / "relu.cu").read_text())
    load = f"import dpt; dpt.cpp_extension.load('new', '{source}', extra_cuda_cflags='-DFLOOR=0')"
    jobs.run(["-c", load], way="cpu_num", env=machine.env())


def check_cupy_arrays():
    import cupy

    def run(op, x):
        arrays, attrs = [x, cupy.empty(0, "uint8")], {"counts": (1,), "attributes": ()}
        return op._definition._forward.evaluate_all(cupy, arrays, attrs, [x.dtype, x.dtype])[0]

    with cupy.cuda.Stream() as stream:
        x = cupy.asarray(np.float32([-1, 2]))
        assert run(in_python().relu2, x).get().tolist() == [0, 2]
        with pytest.raises(ValueError, match=f"stream {stream.ptr}, data {x.data.ptr}$"):
            run(in_cpp().report, x)
        with pytest.raises(NotImplementedError, match=r"relu2 has no CUDA kernel.*cuda_forward"):
            run(in_cpp().relu2, x)


@pytest.mark.parametrize("machine", MACHINES)
def test_kernels_get_cupy_arrays_and_the_current_stream(machine):
    jobs.run(
        ["-c", f"import {__name__} as t; t.check_cupy_arrays()"], way="cpu_num", env=machine.env()
    )


def check_cuda_relu():
    dpt.set_device("gpu")
    relu = in_cuda().cuda_relu

    def both(x):
        x.stop_gradient = False
        return (y := relu(x)), dpt.grad(3 * y, x)[0]

    for dtype in ("float32", "float64"):
        x = np.random.default_rng(0).normal(size=(300, 7)).astype(dtype)
        for y, gradient in (both(dpt.to_tensor(x)), dpt.data_parallel(both)(x)):
            np.testing.assert_array_equal(y.numpy(), np.maximum(x, 0), strict=True)
            np.testing.assert_array_equal(gradient.numpy(), 3 * (x > 0))


@needs_nvcc
@pytest.mark.gpu
def test_a_cuda_kernel_on_a_gpu():
    jobs.run(["-c", f"import {__name__} as t; t.check_cuda_relu()"], way="cpu_num", env=REAL.env())
