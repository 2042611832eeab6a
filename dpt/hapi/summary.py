"""A table of a network's layers."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dpt.distributed import get_rank
from dpt.hapi.batches import as_fields
from dpt.nn import Layer
from dpt.ops.creation import to_tensor, zeros
from dpt.static import InputSpec
from dpt.tensor.mode import no_grad
from dpt.tensor.tensor import Tensor


def summary(
    net: Layer, input_size: Any = None, dtypes: Any = None, input: Any = None
) -> dict[str, int]:
    """Print each layer's shapes and count of parameters, on rank 0.

    The network is run once, in evaluation mode, and is left as it was.

    Args:
        net: The network.
        input_size: The input's shape with its batch axis, where -1 or None stands for 1; or an
            `InputSpec`; or a list of those, one for each input.
        dtypes: The inputs' type, or a list with one for each. By default, floats.
        input: In place of those, an example: a tensor, a list of them, or a dict by argument.

    Returns:
        The counts `total_params` and `trainable_params`. A shared parameter counts once.

    Example:
        >>> dpt.summary(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), (None, 4))
        Layer       Input   Output  Parameters
        0 (Linear)  [1, 4]  [1, 8]          40
        1 (ReLU)    [1, 8]  [1, 8]           0
        40 parameters, 40 of them trainable, in 0.00 MB
        {'total_params': 40, 'trainable_params': 40}
    """
    if not isinstance(net, Layer):
        raise TypeError(f"summary takes a Layer, not {type(net).__name__}.")
    if input is None and input_size is None:
        raise ValueError("summary needs an input_size, such as (1, 3, 224, 224), or an input.")
    rows = _rows_of(net, _zeros_for(input_size, dtypes) if input is None else input)
    parameters = net.parameters()
    total, trainable = _count(parameters), _count(x for x in parameters if not x.stop_gradient)
    if get_rank() == 0:
        rows.insert(0, ("Layer", "Input", "Output", "Parameters"))
        *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
        for *texts, count in rows:
            print(*map(str.ljust, texts, widths), count.rjust(last), sep="  ")
        megabytes = sum(x.size * x.dtype.itemsize for x in parameters) / 1e6
        print(f"{total:,} parameters, {trainable:,} of them trainable, in {megabytes:,.2f} MB")
    return {"total_params": total, "trainable_params": trainable}


def _rows_of(net: Layer, example: Any) -> list[tuple[str, ...]]:
    """One for each call of a layer that has parameters of its own, or no sublayers."""
    rows: list[tuple[str, ...]] = []

    def note(path: str, layer: Layer, inputs: Any, output: Any) -> None:
        name, count = type(layer).__name__, _count(layer.parameters(include_sublayers=False))
        label = f"{path} ({name})" if path else name
        rows.append((label, _shapes_of(inputs), _shapes_of(output), f"{count:,}"))

    with contextlib.ExitStack() as undo, no_grad():
        for path, layer in net.named_sublayers(include_self=True):
            undo.callback(setattr, layer, "training", layer.training)
            if layer.parameters(include_sublayers=False) or not layer.sublayers():
                hook = layer.register_forward_post_hook(functools.partial(note, path))
                undo.callback(hook.remove)
        if isinstance(example, Mapping):
            net.eval()(**{name: _as_input(x) for name, x in example.items()})
        else:
            net.eval()(*map(_as_input, as_fields(example)))
    return rows


def _zeros_for(input_size: Any, dtypes: Any) -> list[Tensor]:
    sizes = as_fields(input_size)
    if not any(isinstance(size, list | tuple | InputSpec) for size in sizes):
        sizes = (sizes,)
    kinds = dtypes if isinstance(dtypes, list | tuple) else [dtypes] * len(sizes)
    if len(kinds) != len(sizes):
        raise ValueError(f"There are {len(sizes)} inputs, but {len(kinds)} dtypes.")
    inputs = []
    for size, kind in zip(sizes, kinds, strict=True):
        shape = size.shape if isinstance(size, InputSpec) else as_fields(size)
        kind = size.dtype if isinstance(size, InputSpec) and kind is None else kind
        inputs.append(zeros([1 if dim in (None, -1) else dim for dim in shape], kind))
    return inputs


def _as_input(item: Any) -> Any:
    return to_tensor(item) if isinstance(item, np.ndarray) else item


def _shapes_of(item: Any) -> str:
    if isinstance(item, list | tuple | Mapping):
        parts = item.values() if isinstance(item, Mapping) else item
        return ", ".join(filter(None, map(_shapes_of, parts)))
    return str(list(item.shape)) if hasattr(item, "shape") else ""


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.size for parameter in parameters)
