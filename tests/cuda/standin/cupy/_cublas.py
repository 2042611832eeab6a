"""Stands in for libcublas. A refusal is a status, as there; its reason goes to stderr."""

import ctypes
import functools
import itertools
import sys
import traceback

import numpy as np

from cupy import _blocks, _cards, _native, _work
from cupy._forward import dtype_named

NOT_INITIALIZED, INVALID_VALUE, EXECUTION_FAILED, INTERNAL_ERROR, NOT_SUPPORTED = 1, 7, 13, 14, 15

_TYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}
# By compute type: the type of alpha and beta, and the allowed pairs of input and output type.
_COMPUTE = {
    68: ("float32", [(0, 0), (2, 2), (14, 14), (2, 0), (14, 0)]),
    70: ("float64", [(1, 1)]),
    77: ("float32", [(0, 0)]),
}
_addresses = itertools.count(0xB1A500000000, 64)
_handles = {}


class _Refusal(Exception):
    pass


def _require(condition, status, reason):
    if not condition:
        raise _Refusal(status, reason)


class _Handle:
    def __init__(self):
        self.device, self.stream, self.workspace = _cards.current(), 0, None

    def set_stream(self, stream):
        _work.queue_at(stream)
        self.stream, self.workspace = stream, None  # cuBLAS documents this reset

    def set_workspace(self, ptr, size):
        _require(ptr % 256 == 0, INVALID_VALUE, "the workspace is not aligned to 256 bytes")
        _blocks.device_span(ptr, size)
        self.workspace = ptr, size

    def set_math_mode(self, mode):
        _require(mode & ~16 in range(5), INVALID_VALUE, f"there is no math mode {mode}")

    def gemm(self, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, (batch, compute, algo) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        _require({transa, transb} <= {0, 1, 2}, INVALID_VALUE, "unknown operation")
        _require(min(m, n, k, batch) >= 0, INVALID_VALUE, "a size is negative")
        _require(-1 <= algo < 24 or 99 <= algo < 116, INVALID_VALUE, f"unknown algorithm {algo}")
        scalar, pairs = _COMPUTE.get(compute, (None, []))
        _require(a[1] == b[1] and (a[1], c[1]) in pairs, NOT_SUPPORTED, "these types do not mix")
        blocks = []
        left = _matrices(*a, batch, m, k, transa, blocks)
        right = _matrices(*b, batch, k, n, transb, blocks)
        out = _matrices(*c, batch, m, n, False, blocks)
        _require(batch < 2 or c[3] or not out.size, INVALID_VALUE, "the results overlap")
        for operand in (left, right):
            _require(not np.shares_memory(out, operand), INVALID_VALUE, "C overlaps an input")
        alpha, beta = _host_scalar(alpha, scalar), _host_scalar(beta, scalar)
        queue = _work.queue_at(self.stream)
        _require(
            self.workspace or not queue.capture,
            EXECUTION_FAILED,
            "a capture needs a workspace, set after the stream",
        )
        if self.workspace:
            blocks.append(_blocks.device_span(*self.workspace)[0])

        def work():
            with np.errstate(all="ignore"):
                product = alpha * (left.astype(scalar) @ right.astype(scalar))
                out[...] = product + beta * out.astype(scalar) if beta else product

        if out.size:
            queue.launch(work, blocks)


def _matrices(ptr, code, leading, stride, batch, rows, columns, is_transposed, blocks):
    """Column-major, as the product sees them."""
    dtype = dtype_named(_TYPES[code])
    shape = (batch, columns, rows) if is_transposed else (batch, rows, columns)
    _require(
        leading >= max(shape[1], 1), INVALID_VALUE, f"leading dimension {leading} is too small"
    )
    if 0 in shape:
        return np.zeros((batch, rows, columns), dtype)
    _require(ptr % dtype.itemsize == 0 and stride >= 0, INVALID_VALUE, "bad address or stride")
    steps = [step * dtype.itemsize for step in (stride, 1, leading)]
    size = int(np.dot(np.subtract(shape, 1), steps)) + dtype.itemsize
    block, memory = _blocks.device_span(ptr, size)
    blocks.append(block)
    stored = np.ndarray(shape, dtype, memory, 0, steps)
    return stored.mT if is_transposed else stored


def _host_scalar(ptr, dtype):
    block, memory = _blocks.span(ptr, np.dtype(dtype).itemsize)
    _require(not _blocks.is_on_device(block), INVALID_VALUE, "alpha and beta belong on the host")
    return memory.view(dtype)[0]


def _call(name, handle, *arguments):
    if name == "create":
        address = ctypes.c_void_p.from_address(handle).value = next(_addresses)
        _handles[address] = _Handle()
        return
    _require(handle in _handles, NOT_INITIALIZED, f"{handle:#x} is not a handle")
    _require(_handles[handle].device == _cards.current(), EXECUTION_FAILED, "another device")
    if name == "destroy":
        del _handles[handle]
    else:
        getattr(_handles[handle], name)(*arguments)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_longlong), ctypes.c_int)
def _handler(name, words, count):
    try:
        _call(name.decode(), *words[:count])
    except _Refusal as refusal:
        status, reason = refusal.args
    except RuntimeError as error:
        status, reason = EXECUTION_FAILED, error
    except Exception:  # ctypes would turn it into an arbitrary status, perhaps success
        status, reason = INTERNAL_ERROR, traceback.format_exc()
    else:
        return 0
    print(f"cuBLAS stand-in, {name.decode()}: {reason}", file=sys.stderr)
    return status


@functools.cache
def load():
    library = _native.support("cublas.cpp")
    address = ctypes.cast(_handler, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "standin_handler").value = address
    return library._name
