"""Builds an ONNX graph from the forms that ops declare.

A form is the name of an ONNX op, or `(graph, result, *inputs, **attrs)`, which adds nodes to the
Graph and returns the result's name. With several results it is given a list, and returns one.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

import dpt
from dpt.ir.body import flattened
from dpt.ir.dims import Dim, Shape, Symbol, is_bound
from dpt.ir.kinds import is_float
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation, Value
from dpt.ir.structural import CONSTANT, FEED, LOAD, SIZE
from dpt.ops.summation import total_type
from dpt.static.models.format import ModelError
from dpt.static.models.reader import Model

Operand: TypeAlias = Value | str | np.ndarray | np.generic
"""A value of the program, the name of a node's result, or a constant."""

_IR_VERSION = 8
_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_SIZE_FUNCTIONS = {"+": "Add", "-": "Sub", "*": "Mul", "min": "Min", "max": "Max"}

_MOVING = {"cast", "copy", "settle", "reshape", "transpose", "slice", "concat", "take", "scan"}
"""Ops whose forms take every type."""
_LOGICAL = {"logical_and", "logical_or", "logical_xor", "where", "require"}


def _wider_type(op: Op, dtype: DType) -> DType | None:
    """ONNX and its runtimes have few ops for types of under 32 bits. dpt computes alike."""
    if dtype.itemsize >= 4 or op.name in _MOVING or (dtype.kind == "b" and op.name in _LOGICAL):
        return None
    if dtype == "float16" and isinstance(op.onnx, str):  # one node rounds only once
        return None
    return np.dtype("float32" if is_float(dtype) else "int32")


class Graph:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[Value, str] = {}
        self._checks: list[str] = []
        taken = set(reserved)
        self._fresh = (name for i in itertools.count() if (name := f"v{i}") not in taken)
        self._sizes: dict[Dim, str] = {}
        self._axes: dict[Dim, tuple[str, int]] = {}

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node with one result."""
        return self.several(kind, 1, *operands, **attributes)[0]

    def several(self, kind: str, count: int, *operands: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` results."""
        inputs, results = list(map(self.name_of, operands)), [*itertools.islice(self._fresh, count)]
        self.nodes.append(helper.make_node(kind, inputs, results, **attributes))
        return results

    def name_of(self, operand: Operand) -> str:
        if isinstance(operand, Value | str):
            return operand if isinstance(operand, str) else self.names[operand]
        self.constants.append(numpy_helper.from_array(np.asarray(operand), next(self._fresh)))
        return self.constants[-1].name

    def add(self, operation: Operation) -> None:
        op, attrs = operation.op, operation.attrs
        if op is CONSTANT:
            made = [attrs["value"]]
        elif op is SIZE:
            made = [self.size(attrs["dim"])]
        else:
            made = self._computed(operation)
        for value, result in zip(operation.outputs, made, strict=True):
            self.define(value, self.name_of(result))

    def _computed(self, operation: Operation) -> list[Operand]:
        """The op's form, between casts to and from the types that it is computed in."""
        op, attrs = operation.op, operation.attrs
        wider = {x.dtype: wide for x in operation.inputs if (wide := _wider_type(op, x.dtype))}
        inputs, outputs = (
            [x.replace(dtype=wider[x.dtype]) if x.dtype in wider else x for x in values]
            for values in (operation.inputs, operation.outputs)
        )
        for given, x in zip(operation.inputs, inputs, strict=True):
            if x is not given:
                self.names[x] = self.cast(given, x.dtype)
        if not callable(op.onnx):
            made = [self(str(op.onnx), *inputs)]
        elif op.several:
            made = op.onnx(self, outputs, *inputs, **attrs)
        else:
            made = [op.onnx(self, outputs[0], *inputs, **attrs)]
        pairs = zip(made, operation.outputs, strict=True)
        return [self.cast(name, y.dtype) if y.dtype in wider else name for name, y in pairs]

    def define(self, value: Value, name: str) -> None:
        self.names[value] = name
        for axis, dim in enumerate(value.shape):
            self._axes.setdefault(dim, (name, axis))

    def cast(self, x: Operand, dtype: DType | str) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, dim: Dim) -> str:
        """As an int64 scalar."""
        if dim not in self._sizes:
            self._sizes[dim] = self._compute_size(dim)
        return self._sizes[dim]

    def sizes(self, shape: Sequence[Dim]) -> str:
        """As an int64 vector."""
        if is_bound(tuple(shape)):
            return self.name_of(np.array(shape, np.int64))
        vectors = [self("Unsqueeze", self.size(dim), self.sizes([0])) for dim in shape]
        return self("Concat", *vectors, axis=0)

    def reshape(self, x: Operand, shape: Shape) -> str:
        return self("Reshape", x, self.sizes(shape), allowzero=1)

    def slice(self, x: Operand, axis: int, start: Dim, stop: Dim, step: int = 1) -> str:
        return self("Slice", x, *(self.sizes([n]) for n in (start, stop, axis, step)))

    def flip(self, x: Operand, axis: int) -> str:
        """Not a Gather of a falling Range, which ONNX Runtime turns into a Slice that is empty."""
        return self.slice(x, axis, -1, -(2**63), -1)

    def full(self, shape: Shape, number: float, dtype: DType | str) -> str:
        return self("Expand", np.array(number, dtype), self.sizes(shape))

    def summed(
        self, x: Operand, dtype: DType, terms: Dim, form: Callable[[Operand, DType], str]
    ) -> str:
        """`form(x, dtype)`, which adds up so many terms: in float64, if float32 would drift."""
        if (wide := total_type(dtype, terms)) == dtype:
            return form(x, dtype)
        return self.cast(form(self.cast(x, wide), wide), dtype)

    def accumulate(self, kind: str, start: Operand, x: Value, axis: int) -> str:
        """The running results of a binary op along an axis, on which `start` has size 1."""
        so_far, entry, after, shown = (
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name in itertools.islice(self._fresh, 4)
        )
        nodes = [
            helper.make_node(kind, [so_far.name, entry.name], [after.name]),
            helper.make_node("Identity", [after.name], [shown.name]),
        ]
        _, results = self.several(
            "Scan",
            2,
            self("Squeeze", start, self.sizes([axis])),
            self("Concat", start, x, axis=axis),  # a Scan needs at least one turn
            body=helper.make_graph(nodes, "accumulate", [so_far, entry], [after, shown]),
            num_scan_inputs=1,
            scan_input_axes=[axis],
            scan_output_axes=[axis],
        )
        return self.slice(results, axis, 1, 2**63 - 1)

    def loop(
        self, count: Dim, carries: Mapping[Value, Value], body: Callable[[str], Sequence[Value]]
    ) -> list[str]:
        """Add a Loop. `carries` has the body's value for each carry, and then its first value.

        `body(turn)` adds the nodes of one turn, and returns the next carries and what to stack.
        """
        operands = [
            self.size(count),
            self.name_of(np.array(True)),
            *map(self.name_of, carries.values()),
        ]
        outer = self.nodes, self._checks, self._sizes, self._axes
        self.nodes, self._checks, self._sizes, self._axes = [], [], {**outer[2]}, {**outer[3]}
        turn, goes_on = (Value(next(self._fresh), (), np.dtype(x)) for x in ("int64", "bool"))
        for value in (turn, goes_on, *carries):
            self.define(value, next(self._fresh))
        inputs = [x.replace(name=self.names[x]) for x in (turn, goes_on, *carries)]
        outputs = [goes_on.replace(name=self("Identity", goes_on))]
        results = body(self.names[turn])
        outputs += [y.replace(name=self("Identity", self.after_checks(y))) for y in results]
        inner = helper.make_graph(self.nodes, "body", [*map(_info, inputs)], [*map(_info, outputs)])
        self.nodes, self._checks, self._sizes, self._axes = outer
        return self.several("Loop", len(results), *operands, body=inner)

    def require_zero(self, count: Operand) -> Operand:
        """ONNX cannot raise, but a Gather out of bounds is an error."""
        self._checks.append(self("Gather", np.zeros(1, np.int64), self.cast(count, "int64")))
        return count

    def after_checks(self, value: Value) -> str:
        """The value, made to depend on the checks so that no runtime drops them."""
        if not self._checks:
            return self.names[value]
        shape = self("Shape", value)
        for zero in self._checks:
            shape = self("Add", shape, zero)
        return self("Reshape", value, shape, allowzero=1)

    def _compute_size(self, dim: Dim) -> str:
        if not isinstance(dim, Symbol):
            return self.name_of(np.int64(dim))
        if dim in self._axes:
            name, axis = self._axes[dim]
            return self("Gather", self("Shape", name), np.int64(axis))
        if not dim.operands:
            raise ModelError(f"The size {dim} is not that of any input or earlier result.")
        left, right = map(self.size, dim.operands)
        if dim.name == "//":  # Div would round toward zero
            return self("Div", self("Sub", left, self("Mod", left, right)), right)
        return self(_SIZE_FUNCTIONS[dim.name], left, right)


def to_onnx(model: Model, opset: int) -> onnx.ModelProto:
    recorder = model.program._recorder
    arrays = {
        x.output: x.attrs["value"] if x.op is CONSTANT else recorder.state[x.attrs["name"]].numpy()
        for x in recorder.program.of(LOAD, CONSTANT)
    }
    computed = [x for x in recorder.program if x.op not in (FEED, LOAD, CONSTANT)]
    _check_exportable(computed, sum(array.nbytes for array in arrays.values()))
    inputs = [feed.output for feed in recorder.program.of(FEED)]
    graph = Graph([*(x.name for x in inputs), *model.outputs])
    for value in inputs:
        graph.define(value, value.name)
    for value, array in arrays.items():
        graph.define(value, graph.name_of(array))
    for operation in computed:
        graph.add(operation)

    outputs: list[Value] = []
    for name, variable in model.outputs.items():
        value = recorder.value_of(variable)
        while any(name == x.name for x in (*inputs, *outputs)):
            name += ".output"
        graph.nodes.append(helper.make_node("Identity", [graph.after_checks(value)], [name]))
        outputs.append(value.replace(name=name))
    return helper.make_model(
        helper.make_graph(
            graph.nodes, "model", [*map(_info, inputs)], [*map(_info, outputs)], graph.constants
        ),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="dpt",
        producer_version=dpt.__version__,
    )


def checked_bytes(model: onnx.ModelProto) -> bytes:
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"ONNX cannot express this model: {str(error).strip()} Cast that op's input to another "
            "type, or run the model with dpt.inference."
        ) from None
    return content


def _check_exportable(operations: Sequence[Operation], weight_bytes: int) -> None:
    formed = (x for x in flattened(operations) if x.op not in (SIZE, CONSTANT))
    if lacking := sorted({x.type for x in formed if x.op.onnx is None}):
        raise ModelError(
            f"The ops {lacking} have no ONNX form. Compute that part outside the model, or run it "
            "with dpt.inference."
        )
    if weight_bytes > _MOST_BYTES:
        raise ModelError(
            f"The weights have {weight_bytes:,} bytes, and an ONNX file holds {_MOST_BYTES:,}."
        )


def _info(value: Value) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else repr(dim) for dim in value.shape]
    return helper.make_tensor_value_info(
        value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape
    )
