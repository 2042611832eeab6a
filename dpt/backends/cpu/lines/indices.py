"""Spares the passes around ops that index along an axis, since their kernels can do more.

A kernel wraps a negative index itself, so no wrapped copy is written. And an assignment, which is
recorded as a search for each place's last writer, becomes a plain scatter.
"""

import math

import numpy as np

from dpt.compiler.specialize import prune
from dpt.ir.program import Operation, Program, Value
from dpt.ops.composites import Definition, written_out
from dpt.ops.indexing import checked_index
from dpt.ops.logic import WHERE
from dpt.ops.scattering import MAX_ALONG, PUT_ALONG, WRAPPING, assign_along
from dpt.ops.selection import TAKE_ALONG

_LEAST_SIZE = 2**16  # of an index: a smaller one stays in the cache


def index_directly(program: Program) -> Program:
    if not any(_is_large(x) for x in program.of(*WRAPPING)):
        return program
    return prune(Program(map(_Rewriter(program).rewritten, program)))


def _is_large(operation: Operation) -> bool:
    """And of sizes that never change, since they are compared with constants."""
    is_fixed = all(type(n) is int for x in (*operation.inputs, operation.output) for n in x.shape)
    return is_fixed and math.prod(operation.inputs[1].sizes) >= _LEAST_SIZE


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self._producers = program.producers()

    def rewritten(self, operation: Operation) -> Operation:
        if operation.op is WHERE:
            return self._as_scatter(operation) or operation
        if operation.op in WRAPPING and _is_large(operation):
            (x, index), attrs = operation.inputs, operation.attrs
            given = self._as_given(index, attrs.get("size", x.shape[attrs["axis"]]))
            if given is not index:
                return operation.replace(op=WRAPPING[operation.op], inputs=(x, given))
        return operation

    def _as_scatter(self, choice: Operation) -> Operation | None:
        take, search = self._behind(choice, 1), self._behind(choice, 0, 0, 0)
        if not (take and take.op is TAKE_ALONG and search and search.op is MAX_ALONG):
            return None
        x, values, index = choice.inputs[2], take.inputs[0], search.inputs[1]
        axis = take.attrs["axis"]
        fits = _is_large(search) and (x.shape, values.shape) == (search.output.shape, index.shape)
        if not fits or not self._is_result(
            choice.output, lambda a, b, c: [assign_along(a, b, c, axis)], x, values, index
        ):
            return None
        inputs = values, self._as_given(index, x.sizes[axis]), x
        return choice.replace(op=PUT_ALONG, inputs=inputs, attrs={"axis": axis})

    def _as_given(self, index: Value, size: int) -> Value:
        """What `checked_index` made it of, or else itself."""
        wrap = self._behind(self._producers.get(index), 2)
        if wrap is None or wrap.op is not WHERE:
            return index
        given = wrap.inputs[2]
        is_checked = self._is_result(index, lambda x: [checked_index(x, size, x)], given)
        return given if is_checked else index

    def _behind(self, operation: Operation | None, *path: int) -> Operation | None:
        """The one that is reached by following those inputs in turn."""
        for position in path:
            if operation is None or position >= len(operation.inputs):
                return None
            operation = self._producers.get(operation.inputs[position])
        return operation

    def _is_result(self, value: Value, definition: Definition, *inputs: Value) -> bool:
        """Whether it comes of the inputs by exactly the ops of that definition."""
        steps, (result,) = written_out(definition, inputs, {})
        expected = steps.producers()

        def is_same(x: Value, y: Value) -> bool:
            own, other = self._producers.get(x), expected.get(y)
            if own is None or other is None:
                return x is y
            return (
                (own.op, len(own.inputs), x.dtype) == (other.op, len(other.inputs), y.dtype)
                and all(np.array_equal(own.attrs[key], item) for key, item in other.attrs.items())
                and all(map(is_same, own.inputs, other.inputs))
            )

        return is_same(value, result)
