"""Records a layer's forward pass, so that it can be saved."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

from dpt.nn.layer import Layer
from dpt.runtime.nesting import leaves, map_leaves
from dpt.runtime.tracing.recording import parameter_names
from dpt.static.input_spec import InputSpec
from dpt.static.models.format import ModelError, Saved
from dpt.static.models.writer import saved_form
from dpt.static.program import data
from dpt.static.recorder import StaticRecorder
from dpt.tensor.foreign import as_array, is_array
from dpt.tensor.mode import mode
from dpt.tensor.provenance import user_line
from dpt.tensor.tensor import Tensor


class _LayerRecorder(StaticRecorder):
    is_step = True  # as in a step, `x.shape` has a symbol for a size that varies, not -1

    def __init__(self) -> None:
        super().__init__(_refuse_new_state)

    def elements_of(self, tensor: Tensor) -> NoReturn:
        raise ModelError(
            f"{user_line()}: Python needs the elements of a tensor here, but a saved model holds "
            "only ops. Choose between values with dpt.where."
        )


def _refuse_new_state() -> NoReturn:
    raise ModelError(
        f"{user_line()}: state is created while the layer is being saved. Create it in "
        "__init__, or call the layer once first."
    )


def saved_layer(layer: Layer, input_spec: Sequence[Any] | None) -> Saved:
    if not isinstance(layer, Layer):
        raise TypeError(f"Only a dpt.nn.Layer can be saved this way, not {type(layer).__name__}.")
    if not isinstance(input_spec, list | tuple) or _holds_only_shapes(input_spec):
        raise TypeError(
            "input_spec must be a list with an entry for each argument of forward, such as "
            "[dpt.static.InputSpec([None, 784])]."
        )
    recorder = _LayerRecorder()
    feeds: list[Tensor] = []

    def declare(item: Any, path: str) -> Any:
        if isinstance(item, Tensor):
            item = InputSpec.from_tensor(item)
        elif is_array(item):
            item = InputSpec.from_numpy(as_array(item))
        if not isinstance(item, InputSpec):
            return item
        feeds.append(data(item.name or _as_name(path), item.shape, item.dtype, item.lod_level))
        return feeds[-1]

    modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
    names = parameter_names(layer.forward, len(input_spec))
    try:
        layer.eval()
        with mode.using(recorder=recorder, grad_enabled=False):
            arguments = [map_leaves(declare, *pair) for pair in zip(input_spec, names, strict=True)]
            # The layer may assign to its arguments, and the feeds are what they were before.
            inputs = [_twin(feed) for feed in feeds]
            returned = layer(*arguments)
    finally:
        for part, was_training in modes:
            part.training = was_training
    results: dict[str, Tensor] = {}
    for path, result in leaves(returned).items():
        name = _as_name(path if isinstance(returned, dict) else f"output{path}")
        while name in results:
            name += "_"
        results[name] = result
        if not isinstance(result, Tensor):
            raise ModelError(f"forward must return tensors, but {name} is {type(result).__name__}.")
    return saved_form(recorder, inputs, results)


def _holds_only_shapes(input_spec: Sequence[Any]) -> bool:
    """As in [[1, 784]], which would fix those two numbers in a model that has no input."""
    return bool(input_spec) and all(
        isinstance(entry, list | tuple) and all(isinstance(size, int | None) for size in entry)
        for entry in input_spec
    )


def _as_name(path: str) -> str:
    """`x[0]['mask']` becomes x_0_mask."""
    return "_".join(re.findall(r"[^][']+", path))


def _twin(feed: Tensor) -> Tensor:
    twin = Tensor(feed._data)
    twin._lengths = feed._lengths
    return twin
