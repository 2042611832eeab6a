"""Finds what exporters take apart: linear layers, tied weights, norms and activations."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dpt.onnx.importing.graph import Model, Node

Pattern: TypeAlias = tuple[Any, ...] | str | float
"""An operator with its inputs' patterns, a variable, or a constant."""
Found: TypeAlias = dict[str, Any]
"""The value that each variable stands for, and under "axis" that of the reductions."""

_CENTERED = ("Sub", "x", ("ReduceMean", "x"))
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTERED, 2.0)), "epsilon"))
_LAYER_NORM = ("Add", ("Mul", ("Div", _CENTERED, _DEVIATION), "scale"), "bias")

_SHIFTED = ("Sub", "x", ("ReduceMax", "x"))
_LOG_SOFTMAX = ("Sub", _SHIFTED, ("Log", ("ReduceSum", ("Exp", _SHIFTED))))

_CUBIC = ("Add", "x", ("Mul", ("Pow", "x", 3.0), 0.044715))
_GATES = {
    ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0): "none",
    ("Add", ("Erf", ("Mul", "x", math.sqrt(0.5))), 1.0): "none",
    ("Add", ("Tanh", ("Mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0): "tanh",
}
_GELUS = {
    ("Mul", ("Mul", first, second), third): approximate
    for gate, approximate in _GATES.items()
    for first, second, third in [("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x")]
}


class Dense(NamedTuple):
    """The stored tensors of a linear layer. In the graph it goes by its weight's name."""

    weight: str
    bias: str | None
    is_transposed: bool
    module: str


def fuse(model: Model, weights: set[str]) -> None:
    """Put one node, which is faster or more exact, for each layer norm, GELU and log-softmax."""
    matcher = _Matcher(model, weights)
    for node in model.graph.walk():
        found = matcher.match(_LAYER_NORM, node)
        if found and found["axis"] == -1 and (epsilon := matcher.number(found["epsilon"])) > 0:
            node.op, node.attrs = "LayerNormalization", {"axis": -1, "epsilon": epsilon}
            node.inputs = [found[name] for name in ("x", "scale", "bias")]
        if found := matcher.match(_LOG_SOFTMAX, node):
            node.op, node.inputs, node.attrs = "LogSoftmax", [found["x"]], {"axis": found["axis"]}
            node.opset = max(node.opset, 13)
        for pattern, approximate in _GELUS.items():
            if found := matcher.match(pattern, node):
                node.op, node.inputs = "Gelu", [found["x"]]
                node.attrs = {"approximate": approximate}
    model.graph.prune()


class _Matcher:
    def __init__(self, model: Model, weights: set[str]) -> None:
        self._stored, self._weights = model.stored, weights
        self._producers = {node.outputs[0]: node for node in model.graph.walk()}

    def number(self, name: str) -> float:
        """NaN, unless it is a constant scalar."""
        array = self._stored.get(name)
        return math.nan if array is None or array.ndim or name in self._weights else float(array)

    def match(self, pattern: Pattern, node: Node) -> Found | None:
        return next(self._matches(pattern, node.outputs[0], {}), None)

    def _matches(self, pattern: Pattern, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield found | {pattern: name}
        elif not isinstance(pattern, tuple):
            if math.isclose(self.number(name), pattern, rel_tol=1e-7):
                yield found
        elif (node := self._producers.get(name)) and node.op == pattern[0]:
            if node.op.startswith("Reduce"):
                if (axis := self._kept_axis(node)) is None or found.get("axis", axis) != axis:
                    return
                found = found | {"axis": axis}
            for inputs in [node.inputs, node.inputs[::-1]][: 1 + (node.op in ("Add", "Mul"))]:
                for first in self._matches(pattern[1], inputs[0], found):
                    is_unary = len(pattern) == 2
                    yield from [first] if is_unary else self._matches(pattern[2], inputs[1], first)

    def _kept_axis(self, node: Node) -> Any:
        """That of a reduction, if it has one and keeps it."""
        axes: Any = self._stored.get(node.inputs[1]) if node.inputs[1:] else node.attrs.get("axes")
        return (
            np.asarray(axes).item() if node.attrs["keepdims"] and np.shape(axes) == (1,) else None
        )


def tie(model: Model, weights: set[str]) -> None:
    """Tie an output layer to its embedding again, if the exporter stored it transposed."""
    stored = model.stored
    tables = {x.inputs[0] for x in model.graph.walk() if x.op == "Gather"} & weights
    by_start = {(stored[x].T.shape, stored[x].T.flat[:64].tobytes()): x for x in sorted(tables)}
    for name in sorted(weights - tables):
        array = stored[name]
        table = by_start.get((array.shape, array.flat[:64].tobytes()))
        if table and array.ndim == 2 and np.ptp(array) and np.array_equal(array, stored[table].T):
            model.graph.nodes.insert(0, Node("Transpose", [table], [name]))
            weights.remove(name)
            del stored[name]


def find_linear_layers(model: Model, weights: set[str]) -> list[Dense]:
    """Replace the products with a matrix that has no other use by nodes that call a layer.

    A matrix with other uses stays a plain parameter, since a change that LoRA merges into it would
    reach those too.
    """
    users: dict[str, list[Node]] = defaultdict(list)
    outputs = set(model.graph.outputs)
    for node in model.graph.walk():
        outputs.update(name for graph in node.subgraphs for name in graph.outputs)
        for name in node.inputs:
            users[name].append(node)

    def only_user(name: str) -> Node | None:
        return users[name][0] if len(users[name]) == 1 and name not in outputs else None

    def is_bias(name: str, size: int) -> bool:
        return name in weights and model.stored[name].shape == (size,) and bool(only_user(name))

    layers = []
    for weight in [name for name, x in model.stored.items() if name in weights and x.ndim == 2]:
        factor, first = weight, only_user(weight)
        if first and first.op == "Transpose" and first.attrs.get("perm", [1, 0]) == [1, 0]:
            factor = first.outputs[0]
        products = users[factor]
        ways = {_way(node, factor) for node in products}
        if factor in outputs or len(ways) != 1 or None in ways:
            continue
        is_transposed = ways.pop() != (factor != weight)
        size, bias = model.stored[weight].shape[not is_transposed], None
        for node in products:
            addend = node.inputs[2] if node.op == "Gemm" and node.inputs[2:] else ""
            node.op, node.attrs, node.inputs = "Linear", {}, [node.inputs[0], weight, addend]
        node = products[0]
        if len(products) == 1 and is_bias(node.inputs[2], size):
            bias = node.inputs.pop()
        elif len(products) == 1 and not node.inputs[2] and (add := only_user(node.outputs[0])):
            addend = add.inputs[0] if add.inputs[-1] == node.outputs[0] else add.inputs[-1]
            if add.op == "Add" and is_bias(addend, size):
                bias, add.op, add.inputs = addend, "Identity", node.outputs[:1]
        layers.append(Dense(weight, bias, is_transposed, node.module))
    model.graph.prune()
    return layers


def _way(node: Node, matrix: str) -> bool | None:
    """Whether the node takes the matrix transposed, or None unless it is a linear layer's."""
    if node.inputs[1:2] != [matrix] or node.inputs.count(matrix) > 1:
        return None
    if node.op == "Gemm" and [node.attrs[x] for x in ("transA", "alpha", "beta")] == [0, 1, 1]:
        return bool(node.attrs["transB"])
    return False if node.op == "MatMul" else None
