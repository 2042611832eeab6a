"""Matrix products, in cuBLAS. It is called directly, because CuPy refuses to while a graph is
captured, and mishandles batches of 16-bit matrices.
"""

import ctypes
import functools
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy
from cuda import pathfinder

from collectives.gpus import INSTALL, GpuError
from dpt.backends.cuda import scratch
from dpt.backends.cuda.kernels import Queued, zeroing
from dpt.backends.cuda.loops import Calls, Job, copy_jobs
from dpt.backends.strides import axes_of, merged
from dpt.tensor.device import Array

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_IN_SINGLE, _IN_DOUBLE, _IN_TF32, _ANY_ALGORITHM = 68, 70, 77, -1
_NO_NARROW_SUMS = 16  # or cuBLAS may add up the parts of a long 16-bit product in 16 bits
_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA recommends for its largest cards

_MATRIX = (c_void_p, c_int, c_int, c_longlong)
PROTOTYPES = {
    "cublasCreate_v2": (ctypes.POINTER(c_void_p),),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, c_int, c_int, c_int, c_int, c_int),
        *(c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX),
        *(c_int, c_int, c_int),
    ),
}


class _Operand(NamedTuple):
    """A matrix for cuBLAS, which goes by columns, so sees the transpose and is asked for that."""

    is_transposed: bool
    fields: tuple[int, int, int, int]
    """Address, type, and the elements between neighbouring lines and between matrices."""


@dataclass(frozen=True)
class Products:
    """One plan's products. A result in 16 bits is added up in float32, and rounded once."""

    allows_tf32: bool

    def calls(self, a: Array, b: Array, out: Array, adds: bool = False) -> Calls:
        """None if it has to go through CuPy. The product replaces `out`, unless it `adds` to it."""
        if a.dtype.name not in _TYPES or max(*a.shape, *b.shape) >= 2**31:
            return None
        if a.size == 0 or out.size == 0:
            return [] if adds else [zeroing(out)]
        (left, right), copies = _fit_for_cublas([a, b])
        multiply, operands = _cublas().multiply, [left, right, *[out] * (1 + adds)]
        product = functools.partial(multiply, self._arguments(left, right, out, adds))

        def warm_up() -> None:
            spare = cupy.empty(out.shape, out.dtype)
            multiply(self._arguments(left, right, spare))

        return [*copies, Queued(product, warm_up, operands=operands)]

    def adding_calls(self, total: Array, a: Array, b: Array, out: Array) -> Calls:
        calls = self.calls(a, b, out, adds=True)
        return calls if calls is None or total is out else [*copy_jobs(total, out), *calls]

    def _arguments(self, a: Array, b: Array, out: Array, adds: bool = False) -> tuple[Any, ...]:
        first, second, result = map(_operand, [b, a, out])
        assert first and second and result
        (m, k), n = a.shape[-2:], b.shape[-1]
        is_double = a.itemsize == 8
        one, kept = map(ctypes.c_double if is_double else ctypes.c_float, (1, int(adds)))
        single = _IN_TF32 if self.allows_tf32 and a.itemsize == 4 else _IN_SINGLE
        return (
            *(first.is_transposed, second.is_transposed, n, m, k),
            *(ctypes.byref(one), *first.fields, *second.fields, ctypes.byref(kept), *result.fields),
            *(out.size // (m * n), _IN_DOUBLE if is_double else single, _ANY_ALGORITHM),
        )


def _fit_for_cublas(factors: list[Array]) -> tuple[list[Array], list[Job]]:
    """The factors, with dense copies in place of those that it cannot read, and the copying."""
    unfit = {i: x for i, x in enumerate(factors) if _operand(x) is None}
    # A transposed matrix stays so, since a copy that turned it would read far apart.
    turned = {i for i, x in unfit.items() if abs(x.strides[-2]) < abs(x.strides[-1])}
    sources = {i: x.swapaxes(-1, -2) if i in turned else x for i, x in unfit.items()}
    copies = scratch.arrays(*[(x.shape, x.dtype) for x in sources.values()])
    jobs: list[Job] = []
    for (i, source), copy in zip(sources.items(), copies, strict=True):
        jobs += copy_jobs(source, copy)
        factors[i] = copy.swapaxes(-1, -2) if i in turned else copy
    return factors, jobs


def _operand(x: Array) -> _Operand | None:
    """None if it needs a dense copy."""
    batch = merged(axes_of(x.shape, [x])[:-2])
    apart = batch[0].strides[0] // x.itemsize if batch else 0
    if len(batch) > 1 or apart < 0:
        return None
    axes = [(size, stride // x.itemsize) for size, stride in zip(x.shape, x.strides, strict=True)]
    for is_transposed, (across, along) in enumerate([axes[-2:], axes[:-3:-1]]):
        (lines, between), (length, step) = across, along
        between = between if lines > 1 else length
        if (step == 1 or length == 1) and length <= between < 2**31:
            fields = (x.data.ptr, _TYPES[x.dtype.name], between, apart)
            return _Operand(bool(is_transposed), fields)
    return None


class _Cublas:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        except pathfinder.DynamicLibNotFoundError as error:
            raise GpuError(f"cuBLAS was not found. Run {INSTALL}.") from error
        for name, types in PROTOTYPES.items():
            getattr(self._library, name).argtypes = types
        self._handle = c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _NO_NARROW_SUMS)
        # With a workspace of ours, cuBLAS allocates nothing while a graph is captured.
        self._workspace = cupy.empty(_WORKSPACE_BYTES, "uint8")

    def multiply(self, arguments: tuple[Any, ...]) -> None:
        handle, workspace = self._handle, self._workspace
        # Setting the stream forgets the workspace, so this order matters.
        self._call("cublasSetStream_v2", handle, cupy.cuda.get_current_stream().ptr)
        self._call("cublasSetWorkspace_v2", handle, workspace.data.ptr, workspace.nbytes)
        self._call("cublasGemmStridedBatchedEx", handle, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            causes = {
                3: " The GPU is out of memory.",
                8: " bfloat16 needs an Ampere or later card.",
                15: " This card does not support the product's types.",
            }
            raise GpuError(f"{name} failed with status {status}.{causes.get(status, '')}")


_cublas = functools.cache(_Cublas)
