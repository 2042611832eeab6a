"""A saved model as a layer, which applies the model's ops to its inputs."""

from collections.abc import Sequence

import numpy as np

from dpt.ir.dims import bind_symbols, is_bound, same_shape
from dpt.ir.evaluator import Evaluator
from dpt.ir.kinds import is_float
from dpt.ir.program import Operation, Value, describe
from dpt.ir.structural import FEED, LOAD, STORE
from dpt.nn.layer import Layer
from dpt.ops.casting import convert, detach
from dpt.static.models.reader import Model
from dpt.static.models.validation import finds_sizes
from dpt.static.recorder import StaticRecorder
from dpt.tensor.dispatch import apply_all, as_tensor, overwrite
from dpt.tensor.mode import can_read, mode
from dpt.tensor.tensor import Tensor, TensorLike


class TranslatedLayer(Layer):
    """What `jit.load` returns. It is frozen, since a file does not say what gradients skip."""

    _is_castable = False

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
        evaluator = _TensorEvaluator(self._recorder, self._fed(inputs))
        operations = (x for x in self._recorder.program if x.op is not FEED)
        with mode.using(grad_enabled=False):
            evaluator.walk(operations, {LOAD: evaluator.load, STORE: evaluator.store})
        outputs = [evaluator.values[value] for value in self._results]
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


class _TensorEvaluator(Evaluator):
    """Applies a model's ops to tensors, so that they are run or recorded like any others."""

    def __init__(self, recorder: StaticRecorder, fed: dict[Value, Tensor]) -> None:
        super().__init__()
        self._recorder, self.values = recorder, dict(fed)
        for value, tensor in fed.items():
            bind_symbols(self.sizes, value.shape, tensor.shape)
        if self.sizes:
            self.check_sizes()

    def apply(self, operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
        return apply_all(operation.op, *inputs, **self.attrs(operation))

    def check_sizes(self, *cause: object) -> None:
        if self._recorder.check_run:
            self._recorder.check_run(tuple(self.sizes.items()))

    def load(self, operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
        """A snapshot, since a later store must not change what was loaded."""
        return [detach(self._recorder.state[operation.attrs["name"]])]

    def store(self, operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
        overwrite(self._recorder.state[operation.attrs["name"]], inputs[0])
        return []
