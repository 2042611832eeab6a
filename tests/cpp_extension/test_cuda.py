"""CUDA kernels: that they build, what they are given, and, on a real GPU, what they compute."""

import shutil

import numpy as np
import pytest

import dpt
from dpt import settings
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
