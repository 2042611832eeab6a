"""Runs a graph by calling each node's converter, so that its ops are run or recorded as usual."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

import dpt
from dpt import Tensor
from dpt.ir.dims import may_equal
from dpt.ir.kinds import is_float
from dpt.ir.op import DType
from dpt.onnx.importing import formulas
from dpt.onnx.importing.converters import CONVERTERS
from dpt.onnx.importing.converters.table import Context
from dpt.onnx.importing.graph import ABSENT, Graph, Input, Model, Node, shown
from dpt.onnx.importing.limits import MOST_KNOWN
from dpt.onnx.importing.values import Sizes, Value, are_known, as_tensor, bytes_in
from dpt.ops.checks import DataError
from dpt.static.models.format import ModelError
from dpt.tensor import dispatch, dtypes
from dpt.tensor.device import HOST
from dpt.tensor.mode import mode
from dpt.tensor.tensor import TensorLike

_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)
"""What ops and converters raise for operands that the operator does not allow."""


class Interpreter:
    def __init__(self, training: bool, floats: DTypeLike | None) -> None:
        """`floats` takes the place of the file's float types, after `astype`."""
        self._training = training
        self._floats = None if floats is None else dtypes.as_dtype(floats)

    def call(
        self,
        model: Model,
        members: Mapping[str, Value],
        inputs: Sequence[TensorLike],
        named: Mapping[str, TensorLike],
        memory_limit: float,
    ) -> list[Value]:
        """`members` has what the layer holds: parameters, buffers and linear layers."""
        names = list(model.inputs)
        given = {**dict(zip(names, inputs, strict=False)), **named}
        if len(inputs) + len(named) != len(names) or given.keys() != set(names):
            raise TypeError(
                f"The model takes the inputs {shown(names)}, but got {len(inputs)} by position and "
                f"{list(named)} by name."
            )
        fed = [_fed(name, given[name], model.inputs[name], self._floats) for name in names]
        with mode.using(bytes_left=memory_limit):
            return list(map(self.tensor, self.run({**model.stored, **members}, model.graph, fed)))

    def run(self, outer: Mapping[str, Value], graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """What it computes counts against `mode.bytes_left` for as long as it is needed."""
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"a subgraph of {len(graph.inputs)} inputs is given {len(inputs)}")
        values = {**outer, **dict(zip(graph.inputs, inputs, strict=True)), ABSENT: None}
        with mode.using(bytes_left=mode.bytes_left):
            for node, finished in zip(graph.nodes, graph.last_uses, strict=True):
                made = zip(node.outputs, self._results(node, values), strict=False)
                values.update(named := {name: value for name, value in made if name})
                freed = [values.pop(name) for name in finished]
                mode.bytes_left += bytes_in(freed) - bytes_in(list(named.values()))
        return [values[name] for name in graph.outputs]

    def tensor(self, value: Value) -> Value:
        if self._floats and isinstance(value, np.ndarray) and is_float(value.dtype):
            # A mask's -3e38 must stay finite, since it is multiplied by 0.
            largest, wide = dpt.finfo(self._floats).max, value.astype(np.float64)
            value = np.where(np.isinf(wide), wide, wide.clip(-largest, largest))
        return self._in_own_type(as_tensor(value))

    def _in_own_type(self, x: Value) -> Value:
        is_other = self._floats and isinstance(x, Tensor) and x.dtype != self._floats
        return x.astype(self._floats) if is_other and is_float(x.dtype) else x

    def _results(self, node: Node, values: dict[str, Value]) -> list[Value]:
        inputs = [values[name] for name in node.inputs]
        run = functools.partial(self.run, values)
        context = Context(node.opset, node.outputs, self._training, run, self.run)
        try:
            results = self._apply(node, inputs, context)
            if any(node.outputs[len(results) :]):
                raise ValueError(f"dpt gives only its first {len(results)} outputs")
        except (ModelError, DataError):
            raise
        except _MISFITS as error:
            given = [f"{shown(x)} {_described(values[x])}" for x in node.inputs[:8] if x]
            raise ModelError(
                f"{node} cannot run on {', '.join(given) or 'no inputs'}: {str(error).rstrip('.')}."
            ) from error
        return results

    def _apply(self, node: Node, inputs: list[Value], context: Context) -> list[Value]:
        converter = CONVERTERS[node.op]
        if node.op == "CastLike":  # so that a constant stays one
            inputs = [inputs[0], np.zeros((), inputs[1].dtype)]

        def on_arrays(arrays: Sequence[Value]) -> list[Value]:
            with mode.using(recorder=None, device=HOST, precision=None):
                made = converter(arrays, node.attrs, context, as_tensor)
                is_small = [isinstance(y, Tensor) and y.size <= MOST_KNOWN for y in made]
                return [y.numpy() if small else y for y, small in zip(made, is_small, strict=True)]

        if converter.folds and are_known(inputs):
            if any(isinstance(x, Sizes) for x in inputs):
                known = formulas.evaluate(node, inputs, on_arrays)
            else:
                known = on_arrays(inputs)
            # A program is better off with the ops that make a large constant than with a copy.
            if known and all(isinstance(y, np.ndarray | Sizes) for y in known):
                return known
        return list(map(self._in_own_type, converter(inputs, node.attrs, context, self.tensor)))


def _fed(name: str, given: TensorLike, declared: Input, floats: DType | None) -> Tensor:
    x, dtype = dispatch.as_tensor(given), declared.dtype
    shape = [None] * x.ndim if declared.shape is None else declared.shape
    pairs = zip(shape, x.dims, strict=False)
    fits = len(shape) == x.ndim and all(a is None or may_equal(a, b) for a, b in pairs)
    if not fits or (is_float(x.dtype) and not is_float(dtype)):
        wanted = [-1 if size is None else size for size in shape]
        hint = " Export the model with a free batch axis." * (
            wanted[1:] == x.shape[1:] and not fits
        )
        raise ValueError(
            f"The input {shown(name)} must be {dtype}{wanted}, but is {x.dtype}{x.shape}.{hint}"
        )
    if x.ndim and -1 in x.shape:  # a size that is free here and fixed there is checked in a run
        x = x.reshape([b if a is None else a for a, b in zip(shape, x.dims, strict=True)])
    return dpt.cast(x, floats if floats and is_float(dtype) else dtype)


def _described(value: Value) -> str:
    if isinstance(value, Tensor | np.ndarray | Sizes):
        return f"({value.dtype}{list(value.shape)})"
    if isinstance(weight := getattr(value, "weight", None), Tensor):
        return f"({weight.dtype}{weight.shape})"
    return f"(a {type(value).__name__})"
