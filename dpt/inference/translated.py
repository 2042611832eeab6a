"""A saved model as a layer, which applies the model's ops to its inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Symbol, is_bound, same_shape, substitute
from dpt.ir.kinds import is_float
from dpt.ir.program import Value, describe
from dpt.ir.structural import FEED, LOAD, STORE
from dpt.nn.layer import Layer
from dpt.ops.casting import convert
from dpt.static.models.reader import Model
from dpt.static.models.validation import finds_sizes
from dpt.tensor.dispatch import apply_all, as_tensor, overwrite
from dpt.tensor.mode import can_read, mode
from dpt.tensor.tensor import Tensor, TensorLike


class TranslatedLayer(Layer):
    """What `jit.load` returns. It is frozen, since a file does not say what gradients skip."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._recorder = model.program._recorder
        self._results = list(map(self._recorder.value_of, model.outputs.values()))
        self._finds_sizes = finds_sizes(self._recorder.program)
        for number, weight in enumerate(self._recorder.state.values()):
            # Not the file's names, which could be those of methods or of dpt's random state.
            weight._name = f"{self._full_name}.weight_{number}"
            self.register_buffer(f"weight_{number}", weight)

    def forward(self, *inputs: TensorLike) -> Tensor | list[Tensor]:
        tensors, sizes, state = self._fed(inputs), dict[Symbol, int](), self._recorder.state
        self._bind(list(tensors), list(tensors.values()), sizes)
        with mode.using(grad_enabled=False):
            for operation in self._recorder.program:
                op, operands = operation.op, [tensors[value] for value in operation.inputs]
                if op is LOAD:
                    tensors[operation.output] = _snapshot(state[operation.attrs["name"]])
                elif op is STORE:
                    overwrite(state[operation.attrs["name"]], operands[0])
                elif op is not FEED:
                    attrs = {key: substitute(x, sizes) for key, x in operation.attrs.items()}
                    results = apply_all(op, *operands, **attrs)
                    self._bind(operation.outputs, results, sizes)
                    tensors.update(zip(operation.outputs, results, strict=True))
        outputs = [tensors[value] for value in self._results]
        return outputs[0] if len(outputs) == 1 else outputs

    def _fed(self, inputs: Sequence[TensorLike]) -> dict[Value, Tensor]:
        feeds = self._recorder.feeds
        if len(inputs) != len(feeds):
            raise TypeError(f"The model takes the inputs {list(feeds)}, but got {len(inputs)}.")
        fed = {}
        for (name, declared), given in zip(feeds.items(), inputs, strict=True):
            is_ragged = name in self._recorder.ragged
            are_samples = is_ragged and isinstance(given, list | tuple)
            x = as_tensor(list(map(np.asarray, given)) if are_samples else given)
            is_kind = is_float(declared.dtype) or np.can_cast(x.dtype, declared.dtype)
            is_shape = same_shape(x.dims, declared.shape) and (x._lengths is not None) >= is_ragged
            if not (is_kind and is_shape):
                raise ValueError(
                    f"The input {name!r} must be {'ragged ' * is_ragged}{describe(declared)}, but "
                    f"is {describe(x._data)}."
                )
            if mode.grad_enabled and not x.stop_gradient:
                raise RuntimeError(
                    f"The input {name!r} needs a gradient, but a loaded model gives none. Detach "
                    "it, or build the layer and give it its weights with set_state_dict."
                )
            if not is_bound(x.dims) or (self._finds_sizes and not can_read()):
                raise ValueError(
                    "A loaded model's sizes must be known when it is called, so that they can be "
                    "checked. Call this one eagerly, outside steps and static programs."
                )
            fed[declared] = convert(x, declared.dtype)
            if is_ragged and x._lengths is not None:
                fed[self._recorder.latest[f"{name}.lengths"]] = x._lengths
        return fed

    def _bind(
        self, values: Sequence[Value], tensors: Sequence[Tensor], sizes: dict[Symbol, int]
    ) -> None:
        """Learn the sizes that these are the first to have, and check the model at them."""
        known = len(sizes)
        for value, tensor in zip(values, tensors, strict=True):
            for dim, size in zip(value.shape, tensor.shape, strict=True):
                if isinstance(dim, Symbol) and not dim.operands:
                    sizes.setdefault(dim, size)
        if len(sizes) > known and self._recorder.check_run:
            self._recorder.check_run(tuple(sizes.items()))


def _snapshot(weight: Tensor) -> Tensor:
    """A later store must not change what was loaded."""
    data: Any = mode.recorder.value_of(weight) if mode.recorder else weight._array()
    return Tensor(data)
