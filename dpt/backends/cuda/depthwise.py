"""Calls of depthwise.cu, for convolutions that have a group for each channel."""

from dpt.backends.cuda import kernels, scratch
from dpt.backends.cuda.kernels import Queued, ceil
from dpt.backends.cuda.loops import Calls, joining_jobs
from dpt.backends.cuda.windows import packs_in, sum_type, window_words
from dpt.ops.reductions import SUM
from dpt.ops.summation import LONGEST_PLAIN_SUM
from dpt.ops.windows import Windows
from dpt.tensor.device import Array

_RUN = LONGEST_PLAIN_SUM // 4
"""The results in one part of the filters' gradient. Few enough that small images fill a card."""


def convolution_calls(x: Array, w: Array, y: Array, windows: Windows) -> Calls:
    return _launch("convolution", packs_in(y, x.shape[3]), [x, w, y], x, y, windows)


def to_images_calls(g: Array, w: Array, x: Array, windows: Windows) -> Calls:
    return _launch("to_images", packs_in(x, x.shape[3]), [g, w, x], x, g, windows)


def to_filters_calls(x: Array, g: Array, w: Array, windows: Windows) -> Calls:
    (parts,) = scratch.arrays(((ceil(g.size // g.shape[3], _RUN), *w.shape), w.dtype))
    calls = _launch("to_filters", packs_in(parts, x.shape[3]), [x, g, parts], x, g, windows)
    return [*calls, *joining_jobs(SUM, parts, w)]


def _launch(
    name: str, threads: int, arrays: list[Array], x: Array, y: Array, windows: Windows
) -> list[Queued]:
    groups, given = x.shape[3], arrays[0].dtype
    types = {"T": given, "Out": arrays[2].dtype, "Total": sum_type(given, windows)}
    words = window_words(windows, x, y, groups, y.shape[3] // groups)
    kernel = kernels.from_file("depthwise.cu", name, **types)
    return kernels.over_threads(kernel, threads, [*words, *kernels.addresses(arrays), _RUN], arrays)
