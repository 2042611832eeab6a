"""Calls on a ragged batch's tokens that are prepared once, and aimed at each run's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from dpt.backends.base import Call, Resizable, Task
from dpt.backends.cpu.kernels import Aim, NativeCall, make
from dpt.ir.dims import is_bound


def resizable(
    task: Task,
    prepare: Callable[[Task], Call],
    aiming: Callable[[NativeCall, dict[int, Any]], Aim | None] | None = None,
) -> Resizable | None:
    """None unless just one size varies. `aiming` is given the operands that have it.

    A call is prepared anew if their strides change, or if there are too few tokens to rule out
    broadcasting.
    """
    values, inputs = (*task.operation.inputs, *task.operation.outputs), len(task.inputs)
    varying = [i for i, value in enumerate(values) if value.is_dynamic]
    sizes = {dim for value in values for dim in value.shape if not is_bound(dim)}
    if len(sizes) != 1:
        return None
    first, axis = varying[0], values[varying[0]].shape.index(sizes.pop())
    kept: tuple[list[tuple[int, ...]], NativeCall, Aim] | None = None

    def run(arrays: Sequence[Any]) -> None:
        nonlocal kept
        tokens, strides = arrays[first].shape[axis], [arrays[i].strides for i in varying]
        if kept and tokens > 1 and strides == kept[0]:
            kept[2](arrays, tokens)
            return make(kept[1])
        call = prepare(task._replace(inputs=arrays[:inputs], outputs=arrays[inputs:]))
        if aiming and tokens > 1 and isinstance(call, NativeCall):
            aim = aiming(call, {i: arrays[i] for i in varying})
            kept = (strides, call, aim) if aim else None
        return make(call)

    return run
