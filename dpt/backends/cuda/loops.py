"""The jobs of loops.cuh: their arguments, and their launches, alone or horizontally fused."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cupy
import numpy as np

from dpt.backends.cuda import kernels
from dpt.backends.cuda.kernels import Queued
from dpt.backends.cuda.source import Body, copy_body, joining_body
from dpt.backends.strides import Axis, axes_of, merged
from dpt.compiler.fuse import MOST_AXES
from dpt.ir.dims import broadcast_shapes
from dpt.ir.op import Op
from dpt.ops.summation import LONGEST_PLAIN_SUM
from dpt.tensor.device import Array

THREADS = 256
_WARP = 32
_MOST_BLOCKS = 2048
_BUSY_BLOCKS = 256
"""Enough to occupy the largest cards."""
_PART_LENGTH = 64
"""A reduction is cut into parts only while each thread keeps this many elements."""
_MOST_ARGUMENT_WORDS = 512


@dataclass(frozen=True)
class Job:
    """A loop with its arguments, which a launch runs alone or beside others."""

    body: Body
    words: list[int]
    blocks: int
    inputs: Sequence[Array]
    outputs: Sequence[Array]

    def is_independent_of(self, other: "Job") -> bool:
        return not (
            _overlap(self.outputs, [*other.inputs, *other.outputs])
            or _overlap(self.inputs, other.outputs)
        )


def map_jobs(
    body: Body, inputs: Sequence[Array], outputs: Sequence[Array], unless: int = 0
) -> list[Job]:
    """Over the outputs' shape. `unless` is the address of a word that calls the loop off."""
    arrays, count = [*inputs, *outputs], outputs[0].size
    domain = broadcast_shapes(*{array.shape for array in arrays})
    if any(array.shape != domain for array in outputs):
        raise ValueError(f"A loop's operands do not fit: {[array.shape for array in arrays]}")
    blocks = min(_ceil(count, THREADS), _MOST_BLOCKS)
    words = [unless, blocks, count, *_starts(arrays)]
    words += axis_words(axes_of(domain, arrays), body.axes, body.operands)
    return [Job(body, words, blocks, inputs, outputs)] if count else []


def copy_jobs(source: Array, target: Array, unless: int = 0) -> list[Job]:
    body = copy_body(target.itemsize, max(target.ndim, MOST_AXES))
    return map_jobs(body, [source], [target], unless)


def fold_jobs(
    body: Body, reduction: Op, inputs: Sequence[Array], outputs: Sequence[Array], unless: int = 0
) -> list[Job]:
    """The last output has size 1 on the axes that are folded."""
    result = outputs[-1]
    if result.size == 0:
        return []
    domain = broadcast_shapes(*{array.shape for array in (*inputs, *outputs[:-1])})
    domain = (1,) * (result.ndim - len(domain)) + domain
    arrays = [*inputs, *outputs]
    axes = list(zip(axes_of(domain, arrays), result.shape, strict=True))
    kept = [axis._replace(size=size) for axis, size in axes if size != 1]
    folded = [axis for axis, size in axes if size == 1]
    length = math.prod(axis.size for axis in folded)

    # Neighbouring threads should read neighbouring elements.
    is_along_rows = next((size == 1 for axis, size in axes[::-1] if max(axis.size, size) > 1), True)
    least_width = 1 if is_along_rows else min(_power_of_two(result.size), _WARP)
    lanes = min(_power_of_two(length), THREADS // least_width)
    groups = _ceil(result.size, THREADS // lanes)
    parts = max(1, min(_BUSY_BLOCKS // groups, length // (lanes * _PART_LENGTH)))
    parts = max(parts, _ceil(length, lanes * LONGEST_PLAIN_SUM))  # each thread adds in turn

    partial = cupy.empty((parts, result.size), result.dtype) if parts > 1 else result
    assert reduction.identity is not None
    identity = np.array(reduction.identity(result.dtype), result.dtype).tobytes()
    words = [unless, groups * parts, result.size, *_starts([*arrays[:-1], partial])]
    words += axis_words(kept, body.axes, body.operands)
    words += [int.from_bytes(identity, "little", signed=True), length, lanes, is_along_rows]
    words += [parts, result.nbytes, *axis_words(folded, body.axes, body.operands)]
    job = Job(body, words, groups * parts, inputs, [*outputs[:-1], partial])
    if parts == 1:
        return [job]
    joining = joining_body(reduction, result.dtype)
    return [job, *fold_jobs(joining, reduction, [partial], [result.reshape(1, -1)], unless)]


def axis_words(axes: Sequence[Axis], count: int, operands: int) -> list[int]:
    """An `Axes` struct of so many axes."""
    inner_first = merged(axes)[::-1]
    inner_first += [Axis(1, [0] * operands)] * (count - len(inner_first))
    return [axis.size for axis in inner_first] + [x for axis in inner_first for x in axis.strides]


def launch(job: Job) -> Queued:
    if not fits_an_argument(job.body):
        return launch_together([job], (job.body,))
    kernel, arguments = kernels.single(job.body), (kernels.struct(job.words),)
    return Queued(lambda: kernel((job.blocks,), (THREADS,), arguments))


def launch_together(jobs: Sequence[Job], bodies: tuple[Body, ...]) -> Queued:
    """Horizontal fusion: one launch for independent jobs, whose bodies are among those given."""
    blocks = sum(job.blocks for job in jobs)
    offsets: list[int] = []
    entries: list[int] = []
    for job in jobs:
        entry = [bodies.index(job.body), len(offsets), *job.words]
        offsets += [blocks + len(entries)] * job.blocks
        entries += entry
    kernel, table = kernels.horizontal(bodies), cupy.asarray(np.array(offsets + entries, np.int64))
    return Queued(lambda: kernel((blocks,), (THREADS,), (table,)))


def fits_an_argument(body: Body) -> bool:
    return 16 + (2 * body.axes + 1) * (body.operands + 1) <= _MOST_ARGUMENT_WORDS


def _starts(arrays: Sequence[Array]) -> list[int]:
    return [array.data.ptr for array in arrays]


def _overlap(some: Sequence[Array], others: Sequence[Array]) -> bool:
    spans = list(map(_span, others))
    return any(a < stop and start < b for a, b in map(_span, some) for start, stop in spans)


def _span(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _ceil(count: int, each: int) -> int:
    return -(-count // each)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
