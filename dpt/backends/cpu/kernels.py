"""Native kernels: how C files and generated loops are built, found and called."""

import ctypes
import functools
import platform
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dpt.backends.build import BuildError, build
from dpt.backends.cpu.blas import blas_function
from dpt.distributed import get_rank

_FOR_X86 = ("-march=native", "-mprefer-vector-width=512")
# Nothing here lets the compiler change a result: replicas must round alike wherever they run.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    *(_FOR_X86 if platform.machine() == "x86_64" else ["-mcpu=native"]),
    "-fopenmp-simd",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fwrapv",
)
CONTRACTING = "-ffp-contract=fast"
"""For kernels that fix the order of their own sums, and want fused multiply-adds."""
MOST_LANES = 16
"""The widest vector of include/vectors.h. Memory that is padded to it suits any width."""
NAME = "KERNEL"
"""Stands for a generated function's name, so that equal kernels have equal source."""

_FOLDER = Path(__file__).parent
_INCLUDE = re.compile(r'(?m)^#include "(.+)"$')
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_addresses: dict[str, int] = {}


class NativeCall(NamedTuple):
    """A C function and its argument. Whoever made it keeps alive the arrays that it points into."""

    function: int
    argument: ctypes.Structure


Aim: TypeAlias = Callable[[Sequence[Any], int], None]
"""Points a prepared call at new operands with the same strides, and so many tokens."""


def make(call: NativeCall | Callable[[], object]) -> None:
    if isinstance(call, NativeCall):
        _Function(call.function)(ctypes.addressof(call.argument))
    else:
        call()


def integers(*names: str) -> list[tuple[str, type]]:
    """The fields of a ctypes structure for so many int64_t members."""
    return [(name, ctypes.c_int64) for name in names]


class KernelFile(NamedTuple):
    """A C file under this folder, which a process builds when it first needs it."""

    name: str
    flags: tuple[str, ...] = ()

    @functools.cache  # noqa: B019 (the files are constants, and a library is never unloaded)
    def library(self) -> ctypes.CDLL:
        library = build(_source(_FOLDER / self.name), _FLAGS + self.flags)
        if hasattr(library, "dpt_thread_pool"):
            ctypes.c_void_p.in_dll(library, "dpt_thread_pool").value = _thread_pool()
        return library

    @functools.cache  # noqa: B019
    def address(self, function: str) -> int:
        return address_of(self.library()[function])


def _source(*files: Path) -> str:
    """With our own headers written in, each once, since builds are cached by their source."""
    included: set[Path] = set()

    def text_of(file: Path) -> str:
        if (file := file.resolve()) in included:
            return ""
        included.add(file)
        return _INCLUDE.sub(lambda line: text_of(file.parent / line[1]), file.read_text())

    return "\n".join(map(text_of, files))


@functools.cache
def _thread_pool() -> int:
    library = build(_source(_FOLDER / "threads.c"), (*_FLAGS, "-pthread"))
    limit = blas_function("openblas_get_num_threads")
    ctypes.c_void_p.in_dll(library, "dpt_blas_threads").value = limit
    return address_of(library.dpt_threads)


def thread_count() -> int:
    """How many a kernel may use at present."""
    limit = blas_function("openblas_get_num_threads")
    return ctypes.CFUNCTYPE(ctypes.c_int)(limit)() if limit else 1


DRIVER = KernelFile("loops/driver.c")


@functools.cache
def can_build() -> bool:
    """False, after one warning, where C cannot be compiled."""
    try:
        DRIVER.library()
    except BuildError as error:
        if get_rank() == 0:
            warnings.warn(
                "dpt is running on NumPy alone, with the same results but more slowly. Install a C "
                f"compiler, or name one in CC. The cause: {error}",
                RuntimeWarning,
                stacklevel=1,
            )
        return False
    return True


def load_kernels(sources: Iterable[str]) -> None:
    """Build, in one run of the compiler, those that this process does not have yet."""
    missing = sorted({source for source in sources if source not in _addresses})
    if not missing:
        return
    headers = _source(_FOLDER / "include/elements.h", _FOLDER.parent / "expressions.h")
    functions = [source.replace(NAME, f"kernel{i}") for i, source in enumerate(missing)]
    source = "\n".join([headers, *functions])
    try:  # this pass of GCC's turns a chain of choices, as in a clip, into branches
        library = build(source, (*_FLAGS, "-fno-tree-pre"))
    except BuildError:  # other compilers refuse the flag
        library = build(source, _FLAGS)
    for i, source in enumerate(missing):
        _addresses[source] = address_of(library[f"kernel{i}"])


def kernel_address(source: str | None) -> int | None:
    return None if source is None else _addresses[source]


def start_of(array: np.ndarray) -> int:
    """`array.ctypes.data` at a quarter of the cost. NumPy's ABI has it right after the header."""
    if type(array) is not np.ndarray:
        return array.ctypes.data
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type, return-value]
