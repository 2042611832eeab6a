"""Turns a tensor into state that a layer keeps but does not train."""

import numpy as np

from dpt import unique_name
from dpt.ir.op import Type
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, FETCH, LOAD
from dpt.ops.creation import to_tensor
from dpt.runtime.execution.interpreter import interpret
from dpt.tensor.dispatch import new_state
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


def as_buffer(stem: str, tensor: Tensor) -> Tensor:
    """In a static program, a new variable that the start-up program sets to `tensor`."""
    recorder = mode.recorder
    if not recorder or recorder.is_step or not isinstance(tensor._data, Value):
        tensor._label = tensor._label or stem
        tensor._persist()
        return tensor
    program = _ancestry(recorder.program, recorder.value_of(tensor))
    if program.of(FEED, LOAD):
        raise ValueError(
            f"The buffer {stem!r} of a static program must start from constants, not from inputs, "
            "parameters or random ops. Make its value with NumPy and dpt.to_tensor."
        )
    program.add(FETCH, [tensor._data])
    (array,), _ = interpret(program, {}, dict[str, np.ndarray]().__getitem__)
    kind = Type(array.shape, array.dtype)
    return new_state(Tensor, unique_name.generate(stem), kind, lambda: to_tensor(array, kind.dtype))


def _ancestry(program: Program, value: Value) -> Program:
    needed = {value}
    kept: list[Operation] = []
    for operation in reversed(program.operations):
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return Program(reversed(kept))
