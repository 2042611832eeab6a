"""Kernels compiled through CuPy, which keeps them on disk by source, options and card."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from dpt.backends.cuda import source
from dpt.backends.cuda.bodies import Body
from dpt.backends.expressions import c_type
from dpt.ir.op import DType
from dpt.tensor.device import Array

THREADS, PACK = 256, 4  # mirrored in packs.cuh

_singles: dict[Body, Any] = {}


class Queued(NamedTuple):
    """A call that only adds work to the current stream, so that a graph can record it."""

    enqueue: Callable[[], object]
    warm_up: Callable[[], object] | None = None
    """Similar work that changes nothing, so that a library can set itself up before a capture."""
    join: "Queued | None" = None
    """If the work goes to another stream, the later call that waits for it."""
    operands: Sequence[Array] = ()
    """The arrays that it reads or writes, which this keeps alive."""

    def __call__(self) -> None:
        self.enqueue()


def load_singles(bodies: Iterable[Body]) -> None:
    """Build, in one run of the compiler, those that this process does not have yet."""
    if missing := sorted({body for body in bodies if body not in _singles}):
        module = _module(source.single_kernels(missing))
        _singles.update({body: module.get_function(f"loop{i}") for i, body in enumerate(missing)})


def single(body: Body) -> Any:
    load_singles([body])
    return _singles[body]


@functools.cache
def horizontal(bodies: tuple[Body, ...]) -> Any:
    return _module(source.horizontal_kernel(bodies)).get_function("loops")


@functools.cache
def from_file(file_name: str, name: str, **types: DType) -> Any:
    aliases = {alias: c_type(dtype) for alias, dtype in types.items()}
    return _module(source.file_module(file_name, aliases)).get_function(name)


def over_threads(
    kernel: Any, count: int, words: Sequence[int], operands: Sequence[Array]
) -> list[Queued]:
    """The launch of a kernel that takes one struct, with at least `count` threads."""
    grid, arguments = (ceil(count, THREADS),), (struct(words),)
    launch = Queued(lambda: kernel(grid, (THREADS,), arguments), operands=operands)
    return [launch] if count else []


def zeroing(array: Array) -> Queued:
    return Queued(lambda: array.fill(0), operands=[array])


@functools.cache
def _module(code: str) -> Any:
    return cupy.RawModule(code=code, options=source.OPTIONS)


def struct(words: Sequence[int]) -> np.ndarray:
    """CuPy passes an array of one record by value."""
    return np.array([(words,)], [("words", np.int64, (len(words),))])


def addresses(arrays: Sequence[Array]) -> list[int]:
    return [array.data.ptr for array in arrays]


def ceil(count: int, each: int) -> int:
    return -(-count // each)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
