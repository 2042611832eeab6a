"""Calls of pooling.cu."""

from collections.abc import Callable
from typing import Any

from dpt.backends.cuda import kernels
from dpt.backends.cuda.loops import Calls
from dpt.backends.cuda.windows import packs_in, sum_type, window_words
from dpt.ir.op import Op
from dpt.ops.pooling import WINDOW_MAX, WINDOW_SPREAD, WINDOW_SUM
from dpt.ops.windows import Windows
from dpt.tensor.device import Array


def _calls(op: Op, source: Array, target: Array, *places: Array, **at: Any) -> Calls:
    arrays, windows, channels = [source, target, *places], Windows(**at), source.shape[3]
    if not all(x.flags.c_contiguous for x in arrays):
        return None
    images, results = (target, source) if op is WINDOW_SPREAD else (source, target)
    words = [*window_words(windows, images, results, 1, channels), *kernels.addresses(arrays)]
    types = {"T": source.dtype, "Total": sum_type(source.dtype, windows)}
    kernel = kernels.from_file("pooling.cu", op.name, **types)
    return kernels.over_threads(
        kernel, packs_in(target, channels), words + [0] * (not places), arrays
    )


NATIVE: dict[Op, Callable[..., Calls]] = {
    WINDOW_MAX: lambda x, y, places, **at: _calls(WINDOW_MAX, x, y, places, **at),
    WINDOW_SUM: lambda x, *rest, **at: _calls(WINDOW_SUM, x, *rest[::-1], **at),
    WINDOW_SPREAD: lambda g, *rest, size, **at: _calls(WINDOW_SPREAD, g, *rest[::-1], **at),
}
