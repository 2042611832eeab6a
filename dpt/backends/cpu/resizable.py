"""Loops over a ragged batch's tokens that are prepared once, and pointed at each run's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dpt.backends.base import Call, Resizable, Task
from dpt.backends.cpu.kernels import NativeCall, make


def resizable_loop(task: Task, prepare: Callable[[Task], Call]) -> Resizable | None:
    """None unless each operand is one number, or has one for each token."""
    values = *task.operation.inputs, *task.operation.outputs
    varying = [i for i, value in enumerate(values) if value.is_dynamic]
    shapes = {value.shape for value in values} - {(), (1,)}
    if not varying or list(map(len, shapes)) != [1]:
        return None
    inputs = len(task.inputs)

    def prepared(arrays: Sequence[Any]) -> Call:
        return prepare(task._replace(inputs=arrays[:inputs], outputs=arrays[inputs:]))

    stand_ins = [*task.inputs, *task.outputs]
    for i in varying:
        stand_ins[i] = np.empty(2, values[i].dtype)
    call = prepared(stand_ins)
    if not isinstance(call, NativeCall) or call.argument.shape[:2] != [1, 2]:
        return None
    shape, operands = call.argument.shape, [(i, call.argument.operands[i]) for i in varying]

    def run(arrays: Sequence[Any]) -> None:
        for i, operand in operands:
            array = arrays[i]
            if len(array) < 2 or not array.flags.c_contiguous:
                return make(prepared(arrays))
            operand.data, shape[1] = array.ctypes.data, len(array)
        return make(call)

    return run
