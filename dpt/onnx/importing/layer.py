"""The layer that holds an ONNX model's weights, under paths that follow the file's names."""

import functools
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

import dpt
from dpt import nn
from dpt.ir.kinds import is_float
from dpt.nn.initializer import Assign
from dpt.onnx.importing import rewrites
from dpt.onnx.importing.graph import Model, shown
from dpt.onnx.importing.interpreter import Interpreter
from dpt.onnx.importing.limits import MOST_KNOWN, MOST_NESTING
from dpt.onnx.importing.rehearsal import require_fitting_weights
from dpt.onnx.importing.values import Value
from dpt.onnx.importing.weights import (
    find_doubtful,
    find_statistics,
    find_weights,
    separate_merged,
)
from dpt.static.models.format import ModelError
from dpt.tensor.tensor import TensorLike


class Group(nn.Layer):
    """The weights whose names begin alike. It computes nothing."""


class ImportedLayer(nn.Layer):
    """What `onnx.load` returns. It takes the model's inputs by position or by name.

    A call returns a tensor, or a list in the order of `output_names` if there are several.
    """

    def __init__(self, model: Model, also_train: Iterable[str], memory_limit: float) -> None:
        super().__init__()
        self._model, self._memory_limit = model, memory_limit
        self._paths: dict[str, list[str]] = {}
        model.graph.prune()
        separate_merged(model)
        statistics = find_statistics(model)
        weights = find_weights(model) | _named_floats(model, also_train)
        if not also_train and (doubtful := find_doubtful(model, weights | statistics)):
            warnings.warn(
                f"dpt takes {shown(doubtful)} for constants, but by their names they may be "
                "learned. If so, name them in also_train.",
                stacklevel=3,
            )
        rewrites.fuse(model, weights)
        rewrites.tie(model, weights)
        layers = {x.weight: x for x in rewrites.find_linear_layers(model, weights)}
        stored, model.stored = model.stored, {}
        used = {*model.graph.captures, *(x.bias for x in layers.values() if x.bias)}
        # Copies of one tensor cost the file nothing, so its size does not bound them.
        if (nbytes := sum(stored[name].nbytes for name in used & stored.keys())) > memory_limit:
            raise ModelError(
                f"The weights would take {nbytes:,} bytes, and memory_limit is {memory_limit:,}."
            )
        used -= {x.bias for x in layers.values()}
        for name in [name for name in stored if name in used]:
            array = stored.pop(name)  # so that no more than one weight is held twice
            if dense := layers.get(name):
                bias = stored[dense.bias] if dense.bias else None
                self._add_linear(dense, array.T if dense.is_transposed else array, bias)
            elif name in weights:
                owner, key = self._place(name, name)
                parameter = self.create_parameter(array.shape, Assign(array), array.dtype)
                owner.add_parameter(key, parameter)
            elif name in statistics or array.size > MOST_KNOWN:
                owner, key = self._place(name, name)
                owner.register_buffer(key, dpt.to_tensor(array), persistable=name in statistics)
            else:
                model.stored[name] = array
        require_fitting_weights(model, self._members())

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in order."""
        return list(self._model.inputs)

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs, in order."""
        return list(self._model.output_names)

    def forward(self, /, *inputs: TensorLike, **named: TensorLike) -> Any:
        interpreter, members = Interpreter(self.training, self._dtype), self._members()
        outputs = interpreter.call(self._model, members, inputs, named, self._memory_limit)
        return outputs[0] if len(outputs) == 1 else outputs

    def _members(self) -> dict[str, Value]:
        return {x: functools.reduce(getattr, path, self) for x, path in self._paths.items()}

    def _add_linear(self, dense: rewrites.Dense, weight: np.ndarray, bias: Any) -> None:
        stems = [re.fullmatch(r"(.+)[./](weight|bias)", x or "") for x in dense[:2]]
        path = next((stem[1] for stem in stems if stem), dense.module or dense.weight)
        owner, key = self._place(dense.weight, path)
        usual = dpt.get_default_dtype()
        dpt.set_default_dtype(weight.dtype)  # a Linear takes no type
        try:
            attrs = Assign(np.ascontiguousarray(weight)), bias is not None and Assign(bias)
            owner.add_sublayer(key, nn.Linear(len(weight), weight.shape[1], *attrs))
        finally:
            dpt.set_default_dtype(usual)

    def _place(self, name: str, path: str) -> tuple[nn.Layer, str]:
        """The owner and the attribute for a value. Neither can hide anything that a layer has."""
        words = [re.sub(r"\W+", "_", x, flags=re.ASCII).strip("_") for x in re.split("[./]", path)]
        *groups, last = [word[:64] for word in words if word][-MOST_NESTING:] or ["weight"]
        owner: nn.Layer = self
        keys = []
        for word in groups:
            keys.append(key := _free_key(owner, word, may_share=True))
            owner = getattr(owner, key, None) or owner.add_sublayer(key, Group())
        self._paths[name] = [*keys, key := _free_key(owner, last, may_share=False)]
        return owner, key


def _free_key(owner: nn.Layer, word: str, may_share: bool) -> str:
    while hasattr(owner, word) and not (may_share and isinstance(getattr(owner, word), Group)):
        word += f"_{len(vars(owner))}" if word.endswith("_") or not may_share else "_"
    return word


def _named_floats(model: Model, names: Iterable[str]) -> set[str]:
    chosen = {names} if isinstance(names, str) else set(names)
    for name in chosen:
        if name not in model.stored or not is_float(model.stored[name].dtype):
            raise ModelError(f"also_train names {name!r}, but the file stores no such floats.")
    return chosen
