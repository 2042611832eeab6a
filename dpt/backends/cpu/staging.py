"""Calls on a ragged batch's tokens, which each run stages in Python and then makes in one chain.

Between two kernels, Python would find none of its code in the cache, and take three times as long.
Staging gives out memory and fills in arguments, and reads no element. So it can run ahead.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from dpt.backends.base import Call, Frame, Task
from dpt.backends.cpu.kernels import Aim, NativeCall, make
from dpt.backends.cpu.pool import Pool
from dpt.ir.dims import is_bound, substitute
from dpt.ir.program import Operation
from dpt.ops.shapes import RESHAPE

Link: TypeAlias = Callable[[Sequence[Call]], Sequence[Callable[[], object]]]
Aiming: TypeAlias = Callable[[NativeCall, dict[int, Any]], Aim | None]
"""Is given a call, and those of its operands whose size varies, by their positions."""

_pool = Pool()
"""Staging alone takes from it, since calls that are yet to be made use blocks that seem free."""


class Staged:
    """`stage` returns this run's call, if one is needed."""

    def __init__(self, stage: Callable[[], Call | None], frame: Frame) -> None:
        self._stage, self._frame = stage, frame

    def stage(self, kept: list[object]) -> Call | None:
        """`kept` gains the memory that must last until the call is made."""
        call, (values, _, ended) = self._stage(), self._frame
        for value in ended:
            kept.append(_pool.holder_of(values[value]))
            values[value] = None
        return call

    def __call__(self) -> None:
        kept: list[object] = []
        if call := self.stage(kept):
            make(call)


def in_stages(calls: Sequence[Call], link: Link) -> Iterator[Call]:
    """With one call for each run of staged ones, and the native calls between those."""
    for _, group in itertools.groupby(calls, lambda x: isinstance(x, Staged | NativeCall)):
        run = list(group)
        if staged := [i for i, x in enumerate(run) if isinstance(x, Staged)]:
            span = slice(staged[0], staged[-1] + 1)
            run[span] = [functools.partial(_stage_and_make, run[span], link)]
        yield from run


def _stage_and_make(calls: Sequence[Staged | NativeCall], link: Link) -> None:
    kept: list[object] = []
    staged = [x.stage(kept) if isinstance(x, Staged) else x for x in calls]
    for call in link([x for x in staged if x]):
        call()


def staged_view(operation: Operation, frame: Frame, copy: Callable[[Any, Any], Call]) -> Staged:
    """A reshape may have to copy. NumPy would do that too soon, so a call does it."""
    (values, sizes, _), (source,), view = frame, operation.inputs, operation.output
    kernel: Any = operation.op.kernel
    attrs = operation.attrs
    varying = [key for key, item in attrs.items() if not is_bound(item)]
    has_copied = False

    def stage() -> Call | None:
        nonlocal has_copied
        x = values[source]
        if not has_copied:
            found = {key: substitute(attrs[key], sizes) for key in varying}
            y = values[view] = kernel(np, x, **attrs | found)
            has_copied = operation.op is RESHAPE and x.size > 0 and not np.may_share_memory(x, y)
        if not has_copied:
            return None
        y = values[view] = _pool.empty(substitute(view.shape, sizes), view.dtype)
        return copy(x, y.reshape(x.shape))

    return Staged(stage, frame)


def staged_kernel(
    task: Task, frame: Frame, prepare: Callable[[Task], Call], aiming: Aiming | None = None
) -> Staged:
    """If just one size varies, `aiming` lets later runs reuse the first's call.

    It is prepared anew if strides change, or if there are too few tokens to rule out broadcasting.
    """
    (values, sizes, _), operation, inputs = frame, task.operation, len(task.inputs)
    operands = *operation.inputs, *operation.outputs
    made = [value for value in operation.outputs if value.is_dynamic]
    varying = [i for i, value in enumerate(operands) if value.is_dynamic]
    dims = {dim for value in operands for dim in value.shape if not is_bound(dim)}
    axis = operands[varying[0]].shape.index(next(iter(dims))) if len(dims) == 1 else None
    earlier: tuple[list[tuple[int, ...]], NativeCall, Aim] | None = None

    def stage() -> Call:
        nonlocal earlier
        for value in made:
            values[value] = _pool.empty(substitute(value.shape, sizes), value.dtype)
        arrays = list(map(values.__getitem__, operands))
        tokens = 0 if axis is None else arrays[varying[0]].shape[axis]
        strides = [arrays[i].strides for i in varying]
        if earlier and tokens > 1 and strides == earlier[0]:
            earlier[2](arrays, tokens)
            return earlier[1]
        call = prepare(task._replace(inputs=arrays[:inputs], outputs=arrays[inputs:]))
        if aiming and tokens > 1 and isinstance(call, NativeCall):
            aim = aiming(call, {i: arrays[i] for i in varying})
            earlier = (strides, call, aim) if aim else None
        return call

    return Staged(stage, frame)
