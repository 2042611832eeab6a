"""Runs CUDA source on the host."""

import ctypes
import functools
import math
import operator
import re

import numpy as np

from cupy import _blocks, _cards, _native, standin
from cupy._array import ndarray
from cupy._cards import CUDADriverError, CUDARuntimeError
from cupy.cuda import MemoryPointer, get_current_stream

_BOUNDS = r"__launch_bounds__\s*\(((?:[^()]|\([^()]*\))*)\)"
_KERNEL = re.compile(rf"\b__global__\s+(?:void\s+|{_BOUNDS}\s*)+(\w+)\s*\(")
_BARRIER = re.compile(r"__syncthreads|__syncwarp|__shfl_")
_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MOST_PARAMETER_BYTES = 4096


class _Entry(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("sizes", ctypes.POINTER(ctypes.c_int)),
        ("most_threads", ctypes.c_int),
    )


class RawModule:
    def __init__(self, code=None, *, options=()):
        if not isinstance(code, str) or not isinstance(options, tuple):
            raise TypeError("code must be a str, and options a tuple")
        self.code, self.options = code, options

    def compile(self, log_stream=None):
        _library(self.code, self.options)

    def get_function(self, name):
        kernel = RawKernel(self.code, name, self.options)
        kernel.compile()
        return kernel


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, RawModule(code, options=options).options

    def compile(self, log_stream=None):
        _cards.current()
        _entry(self.code, self.options, self.name)

    def __call__(self, grid, block, args, *, shared_mem=0, stream=None):
        library, entry, sizes = _entry(self.code, self.options, self.name)
        grid, block = _extent(grid, _MOST_BLOCKS), _extent(block, _MOST_THREADS)
        if math.prod(block) > min(entry.most_threads, 1024) or shared_mem > 48 * 1024:
            raise CUDADriverError(1, f"a block of {block} is more than {self.name} can have")
        values = [_bytes_of(argument) for argument in args]
        if (given := [len(value) for value in values]) != sizes:
            raise standin.Misuse(f"{self.name} takes arguments of {sizes} bytes, not {given}.")
        blocks = _addressed(values)
        run = functools.partial(
            _native.support("threads.cpp").run,
            ctypes.c_void_p(entry.call),
            (ctypes.c_char_p * len(values))(*values),
            library.standin_place,
            (ctypes.c_uint * 6)(*grid, *block),
            bool(_BARRIER.search(self.code)),
        )

        def work():
            run()
            for used in blocks:
                used.check_margins()

        (stream or get_current_stream())._queue.launch(work, blocks)


def _extent(sizes, limits):
    """CUDA refuses 0. CuPy makes it 1, and so runs a block that the caller did not ask for."""
    if not isinstance(sizes, tuple):
        raise TypeError(f"Expected tuple, got {type(sizes).__name__}")
    sizes = (*map(operator.index, sizes), 1, 1)[:3]
    if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
        raise CUDADriverError(1, f"{sizes} is not between 1 and {limits}")
    return sizes


def _bytes_of(argument):
    if isinstance(argument, ndarray):
        argument = argument.data
    if isinstance(argument, MemoryPointer | None):
        argument = np.uint64(argument.ptr if argument else 0)
    if isinstance(argument, np.ndarray) and argument.size != 1:
        raise TypeError("Only numpy.ndarrays of size one can be passed by value.")
    if not isinstance(argument, np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"Unsupported type {type(argument)}")
    return np.asarray(argument).tobytes()


def _addressed(values):
    """The blocks that words among the arguments point to.

    A low word may be a size, so a host address goes unseen where the heap lies low, as in Debian's
    Python.
    """
    blocks = set()
    for value in values:
        words = np.frombuffer(value, np.int64, len(value) // 8)
        for word in words[(words > 2**40) & (words < 2**48)].tolist():
            if block := _blocks.find(word):
                blocks.add(block)
            elif _blocks.is_mapped(word):
                raise CUDARuntimeError(700, f"a kernel was given the host address {word:#x}")
    return blocks


@functools.cache
def _entry(code, options, name):
    library = _library(code, options)
    if not hasattr(library, name) or not hasattr(library, f"standin_{name}"):
        raise CUDADriverError(500, f'there is no extern "C" kernel named {name}')
    entry, sizes = _Entry.in_dll(library, f"standin_{name}"), []
    while size := entry.sizes[len(sizes)]:
        sizes.append(size)
    if sum(sizes) > _MOST_PARAMETER_BYTES:
        raise CUDADriverError(1, f"{name} has {sum(sizes)} bytes of parameters")
    return library, entry, sizes


@functools.cache
def _library(code, options):
    flags = [option for option in options if option.startswith(("-D", "-I"))]
    return ctypes.CDLL(_native.build((code, flags), lambda: _for_host(code, flags)))


def _for_host(code, flags):
    """Like NVRTC, this has no standard headers."""
    here = _native.HERE
    text = _native.compiler(
        code, "-E", "-nostdinc", "-I", here / "include", "-include", here / "language.h", *flags
    )
    kernels = {name: bounds for bounds, name in _KERNEL.findall(text)}
    entries = [
        f"StandinKernel standin_{name} = "
        f"{{StandinEntry<{name}>::call, StandinEntry<{name}>::sizes, standin_bound({bounds})}};"
        for name, bounds in kernels.items()
    ]
    return "\n".join([re.sub(rf"\b__global__\b|{_BOUNDS}", "", text), *entries])
