"""Tells weights from constants. A file marks neither, so it is decided by how each is used."""

import functools
import re
from collections.abc import Container, Iterable, Iterator

import numpy as np

from dpt.ir.kinds import is_float
from dpt.onnx.importing.converters import CONVERTERS
from dpt.onnx.importing.graph import Model, Node

_WEIGHT_INPUTS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "InstanceNormalization", "GroupNormalization"], (1, 2)),
    "RMSNormalization": (1,),
    "PRelu": (1,),
    "Gemm": (0, 1, 2),
    "RNN": (1, 2, 3),
    "GRU": (1, 2, 3),
    "LSTM": (1, 2, 3, 7),
}
_MATRIX_INPUTS = {"MatMul": (0, 1), "Gather": (0,)}
"""There a matrix is a weight. One of another rank must also meet an activation."""
_MIXING = {"Add", "Sum", "Mul", "Concat", "MatMul", "Einsum"}
_MOVING = {
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Tile", "Slice", "Split", "Gather", "Resize", "Pad", "Concat"),
}
_NO_GRADIENT = {"Shape", "Size", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
_BUFFER_NAMES = re.compile(r"(^|[._/])(mask|inv_freq|cos_cached|sin_cached|running_(mean|var))$")
_LEARNED_NAMES = re.compile(
    r"(^|\.)(weight|bias|gamma|beta|alpha|gate|temperature|(log|logit|layer)_scale|logit_bias)$"
)
_MASKING = 1e4
"""What models add to a score to mask it is at least this large."""


def separate_merged(model: Model) -> None:
    """Undo an exporter's merging of equal tensors, such as the scales and variances of new norms.

    Statistics and sizes get a copy for each use. So do the modules that share a tensor of one
    repeated number, if the file tells which module each node belongs to.
    """
    stored, taken = model.stored, {y for x in model.graph.walk() for y in x.outputs}
    taken |= {*stored, *model.inputs}
    uses: dict[str, dict[object, list[tuple[Node, int]]]] = {}
    is_uniform = functools.cache(lambda name: model.has_modules and _is_uniform(stored[name]))
    for node in model.graph.walk():
        for position, name in enumerate(node.inputs):
            if name in stored and is_float(stored[name].dtype):
                user: object = node.module if is_uniform(name) and node.module else None
                if _is_statistic(node, position) or CONVERTERS[node.op].must_know(position):
                    user = node, position
                uses.setdefault(name, {}).setdefault(user, []).append((node, position))
    for name, users in uses.items():
        for user, places in users.items():
            if user is None or len(users) == 1:
                continue
            copy = f"{user}.{name.rpartition('.')[2]}" if isinstance(user, str) else name
            while copy in taken:
                copy += f"_{len(taken)}"
            taken.add(copy)
            stored[copy] = stored[name]
            model.initializers |= {copy} if name in model.initializers else set()
            for node, position in places:
                node.inputs[position] = copy


def find_statistics(model: Model) -> set[str]:
    nodes = model.graph.walk()
    used = {x for node in nodes for i, x in enumerate(node.inputs) if _is_statistic(node, i)}
    return used & model.stored.keys()


def _is_statistic(node: Node, position: int) -> bool:
    return node.op == "BatchNormalization" and position > 2


def _is_uniform(array: np.ndarray) -> bool:
    return array.size > 1 and bool((array == array.flat[0]).all())


def find_weights(model: Model) -> set[str]:
    """Constant nodes count only if no initializer does, as in the files of Paddle's exporter."""
    floats = {name for name, x in model.stored.items() if is_float(x.dtype) and x.ndim and x.size}
    floats = {name for name in floats if not _BUFFER_NAMES.search(name)}
    return _Search(model, floats & model.initializers).run() or _Search(model, floats).run()


def find_doubtful(model: Model, settled: Container[str]) -> list[str]:
    """The constants that are named as parameters usually are, such as a learned temperature."""
    used = {name for node in model.graph.walk() for name in node.reads} & model.initializers
    return sorted(
        name
        for name in used
        if name not in settled and is_float(model.stored[name].dtype)
        if _LEARNED_NAMES.search(name)
    )


class _Search:
    def __init__(self, model: Model, candidates: set[str]) -> None:
        self._model, self._candidates = model, candidates
        self._nodes = list(model.graph.walk())
        self._producers = {name: node for node in self._nodes for name in node.outputs}
        self._constant = set(model.stored)
        for node in self._nodes:
            if self._constant.issuperset(node.reads) and not node.subgraphs:
                self._constant.update(node.outputs)

    def run(self) -> set[str]:
        stored, constant = self._model.stored, self._constant
        in_place = [x for x in self._inputs_at(_WEIGHT_INPUTS) if x in constant]
        weights = self._sources(in_place, _MOVING | {"Mul", "Div"})  # as of `weight_norm`
        weights = {x for x in weights if stored[x].size > 1 or x in in_place}
        matrices = self._sources(x for x in self._inputs_at(_MATRIX_INPUTS) if x in constant)
        weights |= {x for x in matrices if stored[x].ndim == 2}
        active = self._activations(weights)
        mixed = self._sources(
            name
            for node in self._nodes
            if node.op in _MIXING and not active.isdisjoint(node.inputs)
            for name in node.inputs
        )
        weights |= {x for x in mixed if stored[x].size > 1 and not _is_mask(stored[x])}
        return weights | set(self._lone_biases(weights))

    def _inputs_at(self, positions: dict[str, tuple[int, ...]]) -> Iterator[str]:
        for node in self._nodes:
            if node.op in positions and not self._is_group_norm(node):
                yield from (x for i, x in enumerate(node.inputs) if i in positions[node.op])

    def _is_group_norm(self, node: Node) -> bool:
        """PyTorch writes one as an instance norm of the groups, with constant ones and zeros."""
        before = self._producers.get(node.inputs[0])
        if node.op != "InstanceNormalization" or not before or before.op != "Reshape":
            return False
        scale, bias = (self._model.stored.get(name, np.nan) for name in node.inputs[1:])
        return bool(np.all(scale == 1) and np.all(bias == 0))

    def _sources(self, names: Iterable[str], through: Container[str] = _MOVING) -> set[str]:
        """The candidates whose elements end up in these values."""
        pending, seen = list(names), set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if (node := self._producers.get(name)) and node.op in through:
                    pending += node.inputs[: None if node.op in ("Concat", "Mul") else 1]
        return seen & self._candidates

    def _activations(self, weights: set[str]) -> set[str]:
        """What gradients flow through, unlike positions and masks."""
        active = weights | {name for name, x in self._model.inputs.items() if is_float(x.dtype)}
        active |= {name for node in self._nodes for x in node.subgraphs for name in x.inputs}
        for node in self._nodes:
            reads = node.inputs[:1] if node.op == "CastLike" else node.reads
            if node.op not in _NO_GRADIENT and not active.isdisjoint(reads):
                active.update(node.outputs)
        return active

    def _lone_biases(self, weights: set[str]) -> Iterator[str]:
        """Those of layers with one output, which look like any constant number."""
        for node in self._nodes:
            for bias, other in [node.inputs, node.inputs[::-1]] if node.op == "Add" else ():
                product = self._producers.get(other)
                if product and product.op == "MatMul" and product.inputs[1] in weights:
                    outputs = self._model.stored[product.inputs[1]].shape[1:]
                    if bias in self._candidates and self._model.stored[bias].shape == outputs:
                        yield bias


def _is_mask(array: np.ndarray) -> bool:
    if not np.abs(array.astype(np.float32)).max() < _MASKING:
        return True
    others = array[array != 0]
    return array.ndim > 1 and 0 < others.size < array.size and bool((others == others[0]).all())
