"""Elementwise ops that wait to be computed together, and the reductions that end them.

Each op rounds as it would alone, and a reduction takes its terms in the order in which it would
read them from memory. So when an expression is computed never shows in a result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dpt.backends.cpu.eager.interpreter import Instruction, run_loop
from dpt.backends.cpu.eager.primitives import Signature, calls_function
from dpt.backends.cpu.kernels import make
from dpt.backends.cpu.loops.transposing import transposing_call
from dpt.backends.strides import axes_of, merged
from dpt.ir.op import DType, Op, Type
from dpt.tensor.device import HOST
from dpt.tensor.pending import Pending, finished

Operand: TypeAlias = "np.ndarray | Expression"
Order: TypeAlias = tuple[int, ...]
"""An array's axes as they lie in memory, from the outermost."""

_MOST_OPS = 24
_MOST_STREAMS = 5
"""Of the large arrays that an expression keeps alive."""
# What an op costs, as so many bytes of memory traffic for each element.
_ARITHMETIC_COST, _FUNCTION_COST = 0.25, 3


class _Call(NamedTuple):
    signature: Signature
    operands: tuple[Operand, ...]


class Expression(Pending):
    """An elementwise op on arrays, and on other expressions of its own shape."""

    def __init__(self, op: Op, operands: Sequence[Any], kind: Type) -> None:
        shape: tuple[int, ...] = kind.shape  # type: ignore[assignment]
        orders = {_order_of(x) for x in operands if x.shape == shape and not _is_stretched(x)}
        self.order = orders.pop() if len(orders) == 1 else tuple(range(len(shape)))
        super().__init__(shape, kind.dtype, _strides(shape, kind.dtype, self.order))
        self.nbytes = self.size * self.dtype.itemsize
        self.uses = 0
        """How often it has been computed as part of another, and not kept."""
        signature = Signature(op, tuple(x.dtype for x in operands), kind.dtype)
        operands = [x if x.shape == shape else finished(x) for x in operands]
        self.call: _Call | None = _Call(signature, tuple(operands))
        graph = _Graph(self)
        streams = sum(_bytes_of(x) >= self.size for x in graph.arrays)
        if len(graph.calls) > _MOST_OPS or streams > _MOST_STREAMS:
            self.call = _Call(signature, tuple(map(finished, operands)))

    def finish(self) -> np.ndarray:
        if self.array is None:
            self.keep_shared_parts()
            result = _empty(self.shape, self.dtype, self.order)
            _Graph(self).run(result, self.order)
            self.array = result
            self.call = None  # last, since another thread may be reading both
        return self.array

    def shrink(self) -> None:
        if sum(map(_bytes_of, _Graph(self).arrays)) > 1.25 * self.nbytes:
            self.finish()

    def keep_shared_parts(self) -> None:
        """Finish those of its parts that have cost as much to repeat as they would to store."""
        for part in reversed(_Graph(self).calls):
            if part.uses and part is not self and part.is_worth_keeping():
                part.finish()
                return self.keep_shared_parts()
        return None

    def is_worth_keeping(self) -> bool:
        graph = _Graph(self)
        ops = [call.signature.op for call in graph.calls.values()]
        work = sum(_FUNCTION_COST if calls_function(op) else _ARITHMETIC_COST for op in ops)
        cost = work * self.size + sum(map(_bytes_of, graph.arrays))
        return self.call is not None and self.uses * (cost - self.nbytes) >= self.nbytes


class _Graph:
    """What it now takes to compute an operand: arrays, and calls in an order that works."""

    def __init__(self, root: Operand) -> None:
        self._arrays: dict[int, np.ndarray] = {}
        self.calls: dict[Expression, _Call] = {}
        self._visit(root)
        self.arrays = list(self._arrays.values())

    def _visit(self, x: Operand) -> None:
        if not isinstance(x, Expression):
            self._arrays[id(x)] = x
        elif x not in self.calls and id(x) not in self._arrays:
            if (call := x.call) is None:
                self._arrays[id(x)] = x.finish()
                return
            for operand in call.operands:
                self._visit(operand)
            self.calls[x] = call

    def run(self, result: np.ndarray, order: Order, reduction: Op | None = None) -> None:
        places = {key: place for place, key in enumerate([*self._arrays, *map(id, self.calls)])}
        instructions = tuple(
            Instruction(signature, tuple([places[id(x)] for x in operands]))
            for signature, operands in self.calls.values()
        )
        for part in self.calls:
            part.uses += 1
        *inputs, output = (_in_order(x, order) for x in (*self.arrays, result))
        run_loop(instructions, inputs, output, reduction)


def reduce(op: Op, x: Any, axes: tuple[int, ...]) -> np.ndarray:
    order = _order_of(x)
    result = _empty(tuple(1 if a in axes else n for a, n in enumerate(x.shape)), x.dtype, order)

    def loop_shape(arrays: Sequence[Any]) -> list[int]:
        all_axes = axes_of(x.shape, [*arrays, result])
        return [axis.size for axis in merged([all_axes[a] for a in order])]

    if isinstance(x, Expression):
        x.keep_shared_parts()
        if (x.uses and x.is_worth_keeping()) or loop_shape(_Graph(x).arrays) != loop_shape([x]):
            x.finish()
    _Graph(x).run(result, order, op)
    return result


def dense(x: np.ndarray) -> np.ndarray:
    """A copy, in C's order."""
    copy = HOST.empty(x.shape, x.dtype)
    if call := transposing_call(x, copy):
        make(call)
    else:
        copy[...] = x
    return copy


def _order_of(x: Any) -> Order:
    """An axis of size 1 stays where it is."""
    if isinstance(x, np.ndarray) and x.flags.c_contiguous:
        return tuple(range(x.ndim))
    long_axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    by_stride = iter(sorted(long_axes, key=lambda axis: -abs(x.strides[axis])))
    return tuple(next(by_stride) if size > 1 else axis for axis, size in enumerate(x.shape))


def _is_stretched(x: Any) -> bool:
    return 0 in x.strides and _bytes_of(x) < x.size * x.dtype.itemsize


def _bytes_of(x: Any) -> int:
    if 0 not in x.strides:
        return x.nbytes
    return math.prod(n for n, step in zip(x.shape, x.strides, strict=True) if step) * x.itemsize


def _strides(shape: tuple[int, ...], dtype: DType, order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _empty(shape: tuple[int, ...], dtype: DType, order: Order) -> np.ndarray:
    memory = HOST.empty(tuple([shape[axis] for axis in order]), dtype)
    return memory.transpose([order.index(axis) for axis in range(len(shape))])


def _in_order(x: np.ndarray, order: Order) -> np.ndarray:
    return x[(None,) * (len(order) - x.ndim)].transpose(order) if x.ndim else x
