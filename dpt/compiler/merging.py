"""Merges neighbouring loops that touch the same elements, so that those are fetched once.

Reductions over the same axes share a sweep, as those of batch norm's gradient do. A reduction along
rows also takes in what reads its result: the loop then sweeps each row several times, while that is
in the cache. Softmax, layer norm, cross-entropy and their gradients each become one loop this way.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from dpt.compiler.fuse import extent_of, is_staged, loop_of
from dpt.compiler.inlining import Loop, is_light
from dpt.ir.dims import Shape, estimate, product
from dpt.ir.program import Operation, Program, Value

_MOST_OPS, _MOST_INPUTS = 128, 32
_FARTHEST = 128
"""How many operations ahead a loop looks for another."""
_LONGEST_ROW, _LONGEST_OF_FEW_ROWS, _FEW_ROWS = 2**19, 2**14, 64
"""A row has a single block of threads, so a few long ones would leave the others idle."""


def merge_loops(steps: Sequence[Operation | Loop]) -> Program:
    merged = list(_merged(steps))
    read = {x for step in merged for x in step.inputs}
    return Program(_as_operation(x, read) if isinstance(x, Loop) else x for x in merged)


def _merged(steps: Sequence[Operation | Loop]) -> Iterator[Operation | Loop]:
    pending = deque(steps)
    while pending:
        step = pending.popleft()
        if isinstance(step, Loop) and (reordered := _with_a_partner(step, pending)):
            for _ in reordered:
                pending.popleft()
            pending.extendleft(reversed(reordered))
        else:
            yield step


def _with_a_partner(loop: Loop, following: deque[Operation | Loop]) -> list[Operation | Loop]:
    """The steps up to its partner, with the two merged and ahead of those that need the loop."""
    before: list[Operation | Loop] = []
    after: list[Operation | Loop] = []
    late: set[Value] = set()
    outputs, domain = set(loop.outputs), _domain(loop)
    touched = outputs | {x for x in loop.inputs if x.shape and x.shape == domain}
    for step in itertools.islice(following, _FARTHEST):
        if isinstance(step, Operation) and not is_light(step):
            break
        is_late = not late.isdisjoint(step.inputs)
        if isinstance(step, Loop) and not is_late and not touched.isdisjoint(step.inputs):
            members = tuple(dict.fromkeys(loop.members + step.members))
            if _can_run(both := Loop(members, loop.outputs + step.outputs)):
                return [*before, both, *after]
        if is_late or not outputs.isdisjoint(step.inputs):
            after.append(step)
            late.update(step.outputs)
        else:
            before.append(step)
    return []


def _can_run(loop: Loop) -> bool:
    if len(loop.members) > _MOST_OPS or len(loop.inputs) > _MOST_INPUTS:
        return False
    reductions = [member for member in loop.members if member.op.folds]
    if len({(extent_of(x), x.attrs["axes"]) for x in reductions}) > 1:
        return False
    extents = set(map(extent_of, loop.members))
    if not is_staged(loop.members):
        return len(extents) == 1
    (shape, placement), result = extent_of(reductions[0]), reductions[0].output
    if reductions[0].attrs["axes"] != (len(shape) - 1,) or result.placement != placement:
        return False
    longest = _LONGEST_ROW if estimate(product(shape[:-1])) >= _FEW_ROWS else _LONGEST_OF_FEW_ROWS
    fits = isinstance(shape[-1], int) and 1 < shape[-1] <= longest
    return fits and extents <= {(shape, placement), (result.shape, placement)}


def _domain(loop: Loop) -> Shape:
    return extent_of(next((x for x in loop.members if x.op.folds), loop.members[0]))[0]


def _as_operation(loop: Loop, read: set[Value]) -> Operation:
    """The results of reductions come last."""
    results = {member.output for member in loop.members if member.op.folds}
    outputs = sorted(filter(read.__contains__, loop.outputs), key=results.__contains__)
    return loop_of(list(loop.members), outputs)
