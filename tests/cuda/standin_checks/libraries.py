"""Kernels, cuBLAS and NCCL. Run by test_standin.py, with the stand-in on the path."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
import pytest
from cuda import pathfinder
from cupy.cuda import nccl
from cupy.cuda.driver import CUDADriverError
from cupy.cuda.runtime import CUDARuntimeError
from cupy.standin import Misuse
from ml_dtypes import bfloat16

SOURCE = Path(__file__).with_name("kernels.cu").read_text()
kernel = cupy.RawModule(code=SOURCE).get_function


def words(*values):
    return np.array([(values,)], [("w", "i8", len(values))])


@pytest.mark.parametrize(("name", "is_right"), [("total", True), ("racy_total", False)])
def test_threads_cooperate_and_a_missing_barrier_shows(name, is_right):
    x, out = cupy.arange(50, dtype="f4"), cupy.empty(1, "f4")
    kernel(name)((1,), (64,), (words(x.data.ptr, out.data.ptr, 50),))
    assert (out.item() == sum(range(50))) == is_right


def test_rounding_to_16_bits():
    host = np.random.default_rng(0).normal(size=4096).astype("f4")
    x, half, brain = cupy.array(host), cupy.empty(4096, "f2"), cupy.empty(4096, bfloat16)
    kernel("narrow")((32,), (128,), (x, half, brain, np.float32(3)))
    assert half.tobytes() == (host * 3).astype("f2").tobytes()
    assert brain.tobytes() == (host * 3).astype(bfloat16).tobytes()


def test_bad_launches():
    x, host, one = cupy.zeros(4, "f4"), np.frombuffer(mmap.mmap(-1, 16), "f4"), np.float32(1)
    for kind, name, grid, block, arguments in [
        (CUDADriverError, "narrow", 0, 1, (x, x, x, one)),
        (CUDADriverError, "narrow", 1, 1025, (x, x, x, one)),
        (CUDADriverError, "total", 1, 65, (words(0, 0, 0),)),
        (CUDADriverError, "too_wide", 1, 1, (words(*[0] * 513),)),
        (CUDADriverError, "mangled", 1, 1, ()),
        (Misuse, "narrow", 1, 1, (x, x, x, 1.0)),
        (Misuse, "total", 1, 1, (words(0, 0),)),
        (TypeError, "narrow", 1, 1, (host, x, x, one)),
        (CUDARuntimeError, "total", 1, 1, (words(host.ctypes.data, x.data.ptr, 0),)),
    ]:
        with pytest.raises(kind):
            kernel(name)((grid,), (block,), arguments)
    short = cupy.empty(3, "f2")
    kernel("narrow")((1,), (4,), (x, short, short, one))
    with pytest.raises(CUDARuntimeError, match="outside"):
        short.get()
    with pytest.raises(cupy.cuda.compiler.CompileException, match="stdint"):
        cupy.RawModule(code="#include <stdint.h>").compile()


def test_cublas():
    cublas = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    handle, pointer, long = ctypes.c_void_p(), ctypes.c_void_p, ctypes.c_longlong
    left, right = np.arange(24.0).reshape(2, 3, 4), np.arange(40.0).reshape(2, 5, 4) % 3

    def gemm(ldc=5, batch=2, compute=68):
        """Row-major left @ right.mT is column-major right.mT^T @ left^T."""
        one, zero = (ctypes.byref(ctypes.c_float(x)) for x in (1, 0))
        inputs = pointer(b.data.ptr), 14, 4, long(20), pointer(a.data.ptr), 14, 4, long(12)
        output = pointer(c.data.ptr), 14, ldc, long(15)
        return cublas.cublasGemmStridedBatchedEx(
            handle, 1, 0, 5, 3, 4, one, *inputs, zero, *output, batch, compute, -1
        )

    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b = cupy.array(left, bfloat16), cupy.array(right, bfloat16)
        c, workspace = cupy.empty((2, 3, 5), bfloat16), cupy.empty(1024, "u1")
        assert gemm() == 1
        assert cublas.cublasCreate_v2(ctypes.byref(handle)) == 0
        assert cublas.cublasSetStream_v2(handle, pointer(stream.ptr)) == 0
        assert [gemm(ldc=4), gemm(batch=3), gemm(compute=70)] == [7, 13, 15]
        stream.begin_capture()
        assert gemm() == 13
        assert cublas.cublasSetWorkspace_v2(handle, pointer(workspace.data.ptr), long(1024)) == 0
        assert gemm() == 0
        stream.end_capture().launch()
        np.testing.assert_array_equal(c.get().astype("f8"), left @ right.mT)


def test_nccl():
    def connect(rank, unique_id=nccl.get_unique_id()):  # noqa: B008
        cupy.cuda.Device(rank).use()
        return nccl.NcclCommunicator(2, unique_id, rank)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(connect, range(2))
    x, host, f4, add = cupy.ones(4, "f4"), np.ones(4, "f4"), nccl.NCCL_FLOAT32, nccl.NCCL_SUM
    ptr = x.data.ptr
    for kind, call in [
        (CUDARuntimeError, lambda: first.allReduce(ptr, ptr, x.nbytes, f4, add, 0)),
        (CUDARuntimeError, lambda: first.allReduce(host.ctypes.data, ptr, 4, f4, add, 0)),
        (TypeError, lambda: first.allReduce(ptr, ptr, 4, f4, add, cupy.cuda.Stream.null)),
        (nccl.NcclError, lambda: first.allReduce(ptr, ptr, 4, 99, add, 0)),
        (Misuse, lambda: first.allGather(ptr + 8, ptr, 2, f4, 0)),
        (Misuse, lambda: first.reduceScatter(ptr, ptr + 8, 2, f4, add, 0)),
        (Misuse, lambda: second.allReduce(ptr, ptr, 4, f4, add, 0)),
        (nccl.NcclError, nccl.groupEnd),
    ]:
        with pytest.raises(kind):
            call()

    def on_second(count):
        with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True) as stream:
            y = cupy.ones(4, "f4")
            second.allReduce(y.data.ptr, y.data.ptr, count, f4, add, stream.ptr)
            return y, stream

    held = [on_second(4)]
    nccl.groupStart()
    first.allReduce(ptr, ptr, 4, f4, add, 0)
    assert x.tolist() == [1] * 4
    nccl.groupEnd()
    assert x.tolist() == [2] * 4
    held.append(on_second(3))
    first.allReduce(ptr, ptr, 4, f4, add, 0)
    with pytest.raises(Misuse, match="hang or corrupt"):
        x.get()
    with pytest.raises(Misuse, match="hang or corrupt"):  # on the other rank too
        cupy.cuda.Device().synchronize()
