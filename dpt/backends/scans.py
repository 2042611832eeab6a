"""Prepares the body of a scan once, on memory that every step uses again."""

import math
from collections.abc import Sequence

import numpy as np

from dpt.backends.base import Backend, Call, Task
from dpt.compiler.memory import plan_memory
from dpt.ir.evaluator import Evaluator
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import CONSTANT, LOAD
from dpt.ops.shapes import RESHAPE
from dpt.tensor.device import Array


class BoundScan(Evaluator):
    """A backend makes the calls `before`. Then at each of the `steps` it copies `sequence[:, step]`
    to the buffer of each load, makes the `calls`, and copies each store's buffer to its place.

    All those arrays are dense. Whoever keeps the calls must keep this, which holds their memory.
    """

    def __init__(self, backend: Backend, task: Task) -> None:
        super().__init__()
        attrs, self._backend, self._device = task.attrs, backend, backend.device
        task.operation.op.result_types(task.inputs, attrs)  # native code trusts these sizes
        body, carries = attrs["body"], attrs["carries"]
        self.steps = range(attrs["length"])[:: -1 if attrs["reverse"] else 1]
        self.before: list[Call] = []
        self.calls: list[Call] = []
        self._copies: list[Array] = []

        # What all steps read is planned as state is, which nothing overwrites.
        fed = carries + len(attrs["input_axes"])
        self.constants = body.inputs[fed:]
        loads = [Operation(LOAD, (), (x,), {"name": x}) for x in self.constants]
        rest = body.operations[len(body.inputs) :]
        self._plan = plan_memory(Program([*body.operations[:fed], *loads, *rest]), reuse=True)
        self._scratch = self._device.empty((self._plan.scratch_bytes,), np.dtype(np.uint8))
        inputs = [self._dense(x, self.before) for x in task.inputs[carries:]]
        buffers = list(map(self._memory_of, body.inputs[:fed]))
        self.values.update(zip(body.inputs, [*buffers, *inputs[fed - carries :]], strict=True))

        # Between steps the carries wait in the outputs, so that one may take another's place.
        waiting = task.outputs[:carries]
        self.before += map(backend.copy, task.inputs, waiting)
        self.calls += map(backend.copy, waiting, buffers)
        self.walk(body.work, {})
        results = [self.values[y] for y in body.outputs]
        self.calls += map(backend.copy, results, waiting)
        results = [self._dense(y, self.calls) for y in results[carries:]]
        self.loads = list(map(_by_step, inputs, buffers[carries:], attrs["input_axes"]))
        self.stores = list(map(_by_step, task.outputs[carries:], results, attrs["output_axes"]))

    def prepare(self, task: Task) -> Call:
        """For an operation of the body. A backend may know better ways than its usual one."""
        return self._backend.prepare(task)

    def apply(self, operation: Operation, inputs: list[Array]) -> Sequence[Array]:
        op, attrs = operation.op, operation.attrs
        if op is CONSTANT:
            return [self._device.upload(np.asarray(attrs["value"], order="C"))]
        if op.view:  # the compiler inserts no copies where only a run knows the sizes
            inputs = [self._dense(inputs[0], self.calls)] if op is RESHAPE else inputs
            return self._device.evaluate(op, inputs, attrs, [operation.output.dtype])
        outputs = list(map(self._memory_of, operation.outputs))
        self.calls.append(self.prepare(Task(operation, attrs, inputs, outputs, False)))
        return outputs

    def check_sizes(self, operation: Operation, inputs: list[Array]) -> None:
        raise AssertionError("a body finds no sizes")

    def _memory_of(self, value: Value) -> Array:
        start = self._plan.scratch[value]
        return self._scratch[start : start + value.nbytes].view(value.dtype).reshape(value.sizes)

    def _dense(self, array: Array, calls: list[Call]) -> Array:
        if array.flags.c_contiguous:
            return array
        self._copies.append(copy := self._device.empty(array.shape, array.dtype))
        calls.append(self._backend.copy(array, copy))
        return copy


def _by_step(whole: Array, buffer: Array, axis: int) -> tuple[Array, Array]:
    """The two as [rows, steps, columns] and [rows, columns]."""
    rows, columns = math.prod(buffer.shape[:axis]), math.prod(buffer.shape[axis:])
    return whole.reshape(rows, whole.shape[axis], columns), buffer.reshape(rows, columns)
