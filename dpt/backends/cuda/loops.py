"""The jobs of loops.cuh: their arguments, and their launches, alone or horizontally fused."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import cupy
import numpy as np

from dpt.backends.cuda import kernels, scratch
from dpt.backends.cuda.bodies import Body, copy_body, joining_body
from dpt.backends.cuda.kernels import PACK, THREADS, Queued, addresses, ceil, power_of_two
from dpt.backends.strides import Axis, axes_of, merged
from dpt.compiler.fuse import MOST_AXES, is_staged, reductions_of
from dpt.ir.dims import broadcast_shapes
from dpt.ir.op import Op
from dpt.ir.program import Operation
from dpt.ir.structural import FETCH
from dpt.ops.summation import LONGEST_PLAIN_SUM
from dpt.tensor.device import Array

_BUSY_BLOCKS = 2048
"""Enough to occupy the largest cards: an H100 holds 1,056 at a time."""
_LEAST_WIDTH = 8
"""Where a reduction runs down columns, at least so many threads read side by side."""
_LEAST_TURNS, _MOST_UNCUT_TURNS = 8, 64
"""A reduction is spread over more threads while each keeps the first number of packs, and over more
blocks, at the price of another launch, if each would have more than the second."""
_MOST_ARGUMENT_WORDS = 512


class Folding(NamedTuple):
    """What a loop's reductions do."""

    axes: tuple[int, ...]
    reductions: Sequence[Op]
    """Those that give its last outputs. None are listed if the loop itself needs whole results."""

    @classmethod
    def of(cls, loop: Operation) -> "Folding":
        body = loop.attrs["body"]
        reductions = {x.output: x for x in reductions_of(loop)}
        results = [
            reductions[x] for fetch in body.of(FETCH) if (x := fetch.inputs[0]) in reductions
        ]
        axes = next(iter(reductions.values())).attrs["axes"]
        return cls(tuple(sorted(axes)), [] if is_staged(body) else [x.op for x in results])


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


Calls: TypeAlias = Sequence[Job | Queued] | None
"""What runs an op. None leaves it to its array kernel."""


def map_jobs(
    body: Body, inputs: Sequence[Array], outputs: Sequence[Array], unless: int = 0
) -> list[Job]:
    """Over the outputs' shape. `unless` is the address of a word that calls the loop off."""
    arrays = [*inputs, *outputs]
    domain = broadcast_shapes(*{array.shape for array in arrays})
    if any(array.shape != domain for array in outputs):
        raise ValueError(f"A loop's operands do not fit: {[array.shape for array in arrays]}")
    line, axes = _in_packs(axes_of(domain, arrays), body.operands)
    blocks = min(ceil(count := _count(axes), THREADS), _BUSY_BLOCKS)
    words = [unless, blocks, count, *addresses(arrays), *line]
    words += axis_words(axes, body.axes, body.operands)
    return [Job(body, words, blocks, inputs, outputs)] if count else []


def copy_jobs(source: Array, target: Array, unless: int = 0) -> list[Job]:
    body = copy_body(target.itemsize, max(target.ndim, MOST_AXES))
    return map_jobs(body, [source], [target], unless)


def fold_jobs(
    body: Body,
    folding: Folding,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    unless: int = 0,
    room: Callable[..., list[Array]] = scratch.arrays,
) -> list[Job]:
    """The results have size 1 on the axes that are folded. `room` lends memory for their parts."""
    arrays, operands = [*inputs, *outputs], body.operands
    axes = axes_of(broadcast_shapes(*{array.shape for array in arrays}), arrays)
    kept = [axis for i, axis in enumerate(axes) if i not in folding.axes]
    folded = [axes[i] for i in folding.axes]
    if not _count(kept):
        return []

    # Neighbouring threads should read neighbouring elements.
    innermost = max((i for i, axis in enumerate(axes) if axis.size != 1), default=None)
    if is_along_rows := innermost in folding.axes:
        line, folded = _in_packs(folded, operands)
    else:
        line, kept = _in_packs(kept, operands)
    count, length = _count(kept), _count(folded)
    least_width = 1 if is_along_rows else min(power_of_two(count), _LEAST_WIDTH)
    lanes = min(power_of_two(ceil(length, _LEAST_TURNS)), THREADS // least_width)
    groups = ceil(count, THREADS // lanes)
    parts = _parts(groups, ceil(length, lanes)) if folding.reductions else 1

    results = outputs[len(outputs) - len(folding.reductions) :] if parts > 1 else []
    partials = room(*[((parts, *x.shape), x.dtype) for x in results])
    outputs = [*outputs[: len(outputs) - len(results)], *partials]
    across_parts = Axis(parts, [0] * (operands - len(results)) + [x.nbytes for x in results])
    words = [unless, groups * parts, count, *addresses([*inputs, *outputs]), *line]
    words += [*axis_words(kept, body.axes, operands), length, lanes, is_along_rows]
    words += [*axis_words([across_parts], 1, operands), *axis_words(folded, body.axes, operands)]
    jobs = [Job(body, words, groups * parts, inputs, outputs)]
    for reduction, partial, result in zip(folding.reductions, partials, results, strict=False):
        jobs += joining_jobs(reduction, partial, result, unless)
    return jobs


def joining_jobs(reduction: Op, parts: Array, result: Array, unless: int = 0) -> list[Job]:
    """Folds dense arrays, one for each part. They may lie in the shared scratch memory."""
    body, folding = joining_body(reduction, result.dtype), Folding((0,), [reduction])
    flat = [parts.reshape(len(parts), -1)], [result.reshape(1, -1)]
    return fold_jobs(body, folding, *flat, unless, scratch.own_arrays)


def _parts(groups: int, turns: int) -> int:
    """Into how many a reduction is cut, if uncut each thread would add so many terms in turn."""
    if turns <= _MOST_UNCUT_TURNS:
        return 1
    return max(min(_BUSY_BLOCKS // groups, turns // _LEAST_TURNS), ceil(turns, LONGEST_PLAIN_SUM))


def _in_packs(axes: Sequence[Axis], operands: int) -> tuple[list[int], list[Axis]]:
    """A `Line` struct for the innermost axis, and the axes with that one counted in packs."""
    *outer, (length, steps) = merged(axes) or [Axis(1, [0] * operands)]
    packed = Axis(ceil(length, PACK), [PACK * step for step in steps])
    return [length, packed.size, *steps], [*outer, packed]


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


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
    return 16 + (2 * body.axes + 3) * (body.operands + 1) <= _MOST_ARGUMENT_WORDS


def _overlap(some: Sequence[Array], others: Sequence[Array]) -> bool:
    spans = list(map(_span, others))
    return any(a < stop and start < b for a, b in map(_span, some) for start, stop in spans)


def _span(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize
