"""Reads an ONNX file, and holds each node to its operator's schema and to dpt's converter."""

import functools
import itertools
import math
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, NodeProto, defs, helper

from dpt.ir.op import DType
from dpt.onnx.importing import limits
from dpt.onnx.importing.converters import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET
from dpt.onnx.importing.graph import ABSENT, Graph, Input, Model, Node, shown
from dpt.onnx.importing.stored import TensorReader
from dpt.onnx.importing.values import dtype_of
from dpt.static.models.format import ModelError

_STANDARD = ("", "ai.onnx")
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional
_SCOPES = "pkg.torch.onnx.name_scopes"
_NUMBERS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
_TYPES = ("to", "dtype", "output_dtype", "output_datatype")
"""Attributes that name an element type."""


def read(path: Path, memory_limit: float) -> Model:
    proto = _parsed(path)
    reader = _Reader(TensorReader(path, memory_limit), proto)
    graph = reader.graph(proto.graph, _Scope(ChainMap(), _opset(proto.opset_import), {}, 0))
    if reader.unknown:
        raise ModelError(
            f"The model uses the operators {shown(sorted(reader.unknown))}, which dpt does not "
            "implement."
        )
    inputs = {x.name: _input(x) for x in proto.graph.input if x.name not in reader.stored}
    names = [x.name for x in proto.graph.output]
    if not names:
        raise ModelError("The model has no outputs.")
    has_modules = any(x.key == _SCOPES for node in proto.graph.node for x in node.metadata_props)
    return Model(graph, inputs, names, reader.stored, reader.initializers, has_modules)


def _parsed(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise FileNotFoundError(f"There is no ONNX file at {str(path)!r}.")
    if (size := path.stat().st_size) > limits.MOST_FILE_BYTES:
        raise ModelError(f"{path} has {size:,} bytes; the limit is {limits.MOST_FILE_BYTES:,}.")
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        proto = onnx.ModelProto()
    if not (proto.HasField("graph") and proto.opset_import):
        raise ModelError(f"{path} is truncated or damaged, or is not an ONNX model.")
    return proto


def _opset(imports: Iterable[onnx.OperatorSetIdProto], otherwise: int = NEWEST_OPSET) -> int:
    newest = min(NEWEST_OPSET, defs.onnx_opset_version())
    version = next((x.version for x in imports if x.domain in _STANDARD), min(otherwise, newest))
    if not 1 <= version <= newest:
        raise ModelError(
            f"The model has opset {version}. dpt reads up to {NEWEST_OPSET}, and the installed "
            f"onnx package knows up to {defs.onnx_opset_version()}."
        )
    return version


def _input(info: onnx.ValueInfoProto) -> Input:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise ModelError(f"The input {shown(info.name)} has a {kind}; dpt takes only tensors.")
    tensor = info.type.tensor_type
    try:
        dtype = dtype_of(tensor.elem_type)
    except TypeError as error:
        raise ModelError(f"The input {shown(info.name)} cannot be given: {error}.") from None
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return Input(dtype, shape if tensor.HasField("shape") else None)


class _Scope(NamedTuple):
    names: ChainMap[str, str]
    """From the file's name for a value to the one that no other has."""
    opset: int
    arguments: Mapping[str, AttributeProto]
    """In a function, the attributes of its call."""
    depth: int

    def deeper(self, **changes: Any) -> "_Scope":
        if self.depth >= limits.MOST_NESTING:
            raise ModelError(f"Subgraphs and functions may nest {limits.MOST_NESTING} deep.")
        return self._replace(depth=self.depth + 1, **changes)

    def find(self, name: str, user: object) -> str:
        if name != ABSENT and name not in self.names:
            raise ModelError(
                f"{user} needs {shown(name)}, which is missing: it is no input, weight or earlier "
                "result."
            )
        return name and self.names[name]


class _Reader:
    def __init__(self, tensors: TensorReader, model: onnx.ModelProto) -> None:
        self.stored: dict[str, np.ndarray] = {}
        self.initializers: set[str] = set()
        self.unknown: set[str] = set()
        self._tensors, self._is_from_torch = tensors, model.producer_name == "pytorch"
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._taken: set[str] = set()
        self._outermost = {name for node in model.graph.node for name in node.output}
        self._serials = itertools.count()

    def graph(self, proto: onnx.GraphProto, outer: _Scope) -> Graph:
        scope = outer.deeper(names=outer.names.new_child())
        if proto.sparse_initializer:
            name = proto.sparse_initializer[0].values.name
            raise ModelError(f"The weight {shown(name)} is sparse, which dpt does not read.")
        for tensor in proto.initializer:
            self.initializers.add(name := self.define(tensor.name, scope))
            self.stored[name] = self._tensors.read(tensor, name)
        defaults = {tensor.name for tensor in proto.initializer}
        inputs = [self.define(x.name, scope) for x in proto.input if x.name not in defaults]
        nodes = self._nodes(proto.node, scope)
        outputs = [scope.find(x.name, "A graph's output") for x in proto.output]
        if ABSENT in inputs + outputs:
            raise ModelError("An input or output of a graph has no name.")
        return Graph(inputs, nodes, outputs)

    def define(self, name: str, scope: _Scope) -> str:
        serial = self._count()
        if not isinstance(name, str) or len(name) > limits.MOST_NAME_LENGTH:
            raise ModelError(
                f"The name {shown(name)} is not text of up to {limits.MOST_NAME_LENGTH} characters."
            )
        if name == ABSENT:
            return name
        if name in scope.names.maps[0]:
            raise ModelError(f"The model defines {shown(name)} twice.")
        unique = name
        while unique in self._taken or (unique in self._outermost and scope.depth > 1):
            unique += f"_{serial}"
        self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _count(self) -> int:
        if (serial := next(self._serials)) > limits.MOST_NAMES:
            raise ModelError(f"The model has more than {limits.MOST_NAMES:,} nodes and values.")
        return serial

    def _nodes(self, protos: Iterable[NodeProto], scope: _Scope) -> list[Node]:
        return [node for proto in protos for node in self._node(proto, scope)]

    def _node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        """None for a constant, and several for a call of one of the model's functions."""
        self._count()
        op = shown(proto.op_type)[1:-1]
        if not any(proto.output):
            raise ModelError(f"The {op} node {shown(proto.name)} has no output.")
        node = Node(op, [], list(proto.output), {}, scope.opset, str(proto.name), _module(proto))
        node.inputs = [scope.find(name, node) for name in proto.input]
        given = {
            x.name: scope.arguments[x.ref_attr_name] if x.ref_attr_name else x
            for x in proto.attribute
            if not x.ref_attr_name or x.ref_attr_name in scope.arguments
        }
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            body = self.call(function, node.inputs, given, scope)
            pairs = zip(proto.output, body.outputs, strict=False)
            copies = [Node("Identity", [y], [self.define(x, scope)]) for x, y in pairs if x and y]
            return body.nodes + copies
        is_known = proto.domain in _STANDARD and (op in CONVERTERS or op == "Constant")
        if is_known:
            node.attrs = self._attributes(node, given, scope)
        else:
            self.unknown.add(op if proto.domain in _STANDARD else f"{proto.domain!s}.{op}")
        node.outputs = [self.define(name, scope) for name in proto.output]
        return [node] if is_known and not self._store(node) else []

    def call(
        self,
        function: FunctionProto,
        inputs: Sequence[str],
        given: Mapping[str, AttributeProto],
        outer: _Scope,
    ) -> Graph:
        names = dict(zip(function.input, [*inputs, *[ABSENT] * len(function.input)], strict=False))
        scope = outer.deeper(
            names=ChainMap(names),
            opset=_opset(function.opset_import, outer.opset),
            arguments={x.name: x for x in function.attribute_proto} | dict(given),
        )
        nodes = self._nodes(function.node, scope)
        made = [scope.names.get(name, ABSENT) for name in function.output]
        return Graph(list(inputs), nodes, made)

    def _store(self, node: Node) -> bool:
        """Keep the node's value as a stored tensor, if that is all it is."""
        name = node.outputs[0]
        if node.op == "Constant":
            if len(node.attrs) != 1:
                raise ModelError(f"{node} must have one value.")
            ((key, value),) = node.attrs.items()
            self.stored[name] = np.asarray(value, _NUMBERS.get(key))
        elif node.op == "Identity" and self._is_from_torch and node.inputs[0] in self.initializers:
            # This is how PyTorch writes weights that are separate, and happen to be equal.
            self.stored[name] = self.stored[node.inputs[0]]
            self.initializers.add(name)
            self._tensors.reserve(self.stored[name].nbytes, name)
        return name in self.stored

    def _attributes(
        self, node: Node, given: Mapping[str, AttributeProto], scope: _Scope
    ) -> dict[str, Any]:
        """With the schema's defaults. One that the converter lacks must be at its default."""
        schema: Any = _schema(node)
        if unknown := [name for name in given if name not in schema.attributes]:
            raise ModelError(f"{node} has the unknown attribute {shown(unknown[0])}.")
        taken = {"value", *_NUMBERS} if node.op == "Constant" else CONVERTERS[node.op].parameters
        attrs = {}
        for name, formal in schema.attributes.items():
            default = self._value(node, formal.default_value, scope)
            if name in given and given[name].type != int(formal.type):
                raise ModelError(f"{node} needs an attribute {name!r} of type {formal.type.name}.")
            if name not in given and formal.required:
                raise ModelError(f"{node} lacks its attribute {name!r}.")
            value = self._value(node, given[name], scope) if name in given else default
            if name in taken and value is not None:
                attrs[name] = _dtype(node, value) if name in _TYPES else value
            elif name in given and "definition" not in taken and value != default:
                raise ModelError(f"{node} has {name}={shown(value)}, which dpt does not implement.")
        if "definition" in taken:
            attrs["definition"] = _Definition.of(node, given)
        return attrs

    def _value(self, node: Node, attribute: AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._tensors.read(attribute.t, node.outputs[0])
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, scope)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.UNDEFINED:
                return None
        return helper.get_attribute_value(attribute)


def _schema(node: Node) -> defs.OpSchema:
    """It is checked that the node has the inputs and outputs that it asks for."""
    if not defs.has(node.op, node.opset, ""):
        raise ModelError(f"{node} has an operator that opset {node.opset} lacks.")
    schema = defs.get_schema(node.op, node.opset)
    if schema.since_version < defs.get_schema(node.op, max(node.opset, OLDEST_OPSET)).since_version:
        raise ModelError(
            f"{node} has its meaning of before opset {OLDEST_OPSET}. Update the model with "
            "onnx.version_converter."
        )
    formals = itertools.chain(schema.inputs, itertools.cycle(schema.inputs[-1:]))
    if not (
        schema.min_input <= len(node.inputs) <= schema.max_input
        and schema.min_output <= len(node.outputs) <= schema.max_output
        and all(x or y.option == _OPTIONAL for x, y in zip(node.inputs, formals, strict=False))
    ):
        raise ModelError(
            f"{node} has {sum(map(bool, node.inputs))} inputs and {len(node.outputs)} outputs, but "
            f"it takes {[x.name for x in schema.inputs]} to {[x.name for x in schema.outputs]}."
        )
    return schema


def _dtype(node: Node, number: int) -> DType | None:
    try:
        return dtype_of(number) if number or node.op == "Cast" else None
    except TypeError as error:
        raise ModelError(f"{node} cannot run: {error}.") from None


def _module(proto: NodeProto) -> str:
    """From the marks that PyTorch's two exporters leave."""
    for entry in proto.metadata_props:
        if entry.key == _SCOPES:
            return "".join(re.findall(r"'([^']*)'", str(entry.value))[-2:-1])
    return str(proto.name).rpartition("/")[0]


class _Definition(NamedTuple):
    """A node whose operator the standard defines by others, as its inputs' types decide."""

    content: bytes
    opset: int

    @staticmethod
    def of(node: Node, attributes: Mapping[str, AttributeProto]) -> "_Definition":
        inputs = [name and f"x{i}" for i, name in enumerate(node.inputs)]
        outputs = [name and f"y{i}" for i, name in enumerate(node.outputs)]
        proto = helper.make_node(node.op, inputs, outputs)
        for name, attribute in attributes.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        return _Definition(proto.SerializeToString(), node.opset)

    def __call__(self, inputs: tuple[Input | None, ...]) -> tuple[Graph, dict[str, np.ndarray]]:
        return _expanded(self, inputs)


@functools.lru_cache(maxsize=64)
def _expanded(
    definition: _Definition, inputs: tuple[Input | None, ...]
) -> tuple[Graph, dict[str, np.ndarray]]:
    node = NodeProto.FromString(definition.content)
    schema: Any = defs.get_schema(node.op_type, definition.opset)
    if schema.has_function:
        function = schema.function_body
    else:
        types = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if x
            else onnx.TypeProto()
            for x in inputs
        ]
        encoded = [kind.SerializeToString() for kind in types]
        body = schema.get_context_dependent_function(definition.content, encoded)
        function = FunctionProto.FromString(body)
    if not function.node:
        raise ValueError("the standard does not define it for these attributes and inputs")
    reader = _Reader(TensorReader(None, math.inf), onnx.ModelProto())
    scope = _Scope(ChainMap(), definition.opset, {}, 0)
    given = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    given |= {x.name: x for x in node.attribute}
    graph = reader.call(function, [reader.define(x, scope) for x in node.input], given, scope)
    if reader.unknown:
        raise ValueError(f"its definition uses {sorted(reader.unknown)}, which dpt lacks")
    graph.outputs = [y if x else ABSENT for x, y in zip(node.output, graph.outputs, strict=False)]
    graph.prune()
    return graph, reader.stored
