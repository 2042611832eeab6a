"""Prepared calls of division.c."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpt.backends.base import Call
from dpt.backends.cpu.kernels import load_kernels
from dpt.backends.cpu.loops.calls import loop_call
from dpt.backends.cpu.loops.codegen import LoopSource
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.op import Op
from dpt.ops.arithmetic import FLOOR_DIVIDE, REMAINDER

_LEAST_SIZE = 2**11  # below which a build would not pay


@functools.cache
def _source(is_remainder: bool) -> LoopSource:
    text = Path(__file__).with_suffix(".c").read_text()
    source = LoopSource(f"#define IS_REMAINDER {is_remainder:d}\n{text}")
    load_kernels(source.kernels())
    return source


def _call(is_remainder: bool, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> Call | None:
    if z.dtype != np.float32 or z.size < _LEAST_SIZE or z.ndim > MOST_AXES:
        return None
    return loop_call(_source(is_remainder), np.atleast_1d(x, y), [z])  # so that both come in tiles


NATIVE: dict[Op, Callable[..., Call | None]] = {
    REMAINDER: functools.partial(_call, True),
    FLOOR_DIVIDE: functools.partial(_call, False),
}
