"""Compiles a function for one process, saves a layer for inference, and loads it again."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from dpt.inference.layers import saved_layer
from dpt.inference.translated import TranslatedLayer
from dpt.nn.layer import Layer
from dpt.runtime.alone import CompiledFunction
from dpt.static.models import files
from dpt.static.models.format import MEMORY_LIMIT

__all__ = ["TranslatedLayer", "compile", "load", "save"]


def compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` compiled, on the whole batch and in this process alone.

    It is traced as a `data_parallel` function is, and no gradient flows back through its results.
    But it is not a step: like eager code it never communicates, so one rank may call it.

    Example:
        >>> predict = dpt.jit.compile(nn.Linear(4, 2))
        >>> predict(dpt.ones([8, 4])).shape
        [8, 2]
    """
    return CompiledFunction(function)


def save(
    layer: Layer, path: str | os.PathLike[str], input_spec: Sequence[Any] | None = None
) -> None:
    """Write what `layer.eval()` computes, as a model that runs without the layer's code.

    Args:
        layer: The model.
        path: The prefix of the files' paths.
        input_spec: An entry for each argument of `forward`: an `InputSpec`, an example whose shape
            is then fixed, or a Python value to pass as it is.

    Example:
        >>> dpt.jit.save(nn.Linear(4, 2), "model", [dpt.static.InputSpec([-1, 4])])
        >>> dpt.jit.load("model")(dpt.ones([8, 4])).shape
        [8, 2]
    """
    files.save(saved_layer(layer, input_spec), files.Paths.of(path))


def load(path: str | os.PathLike[str], *, memory_limit: int = MEMORY_LIMIT) -> TranslatedLayer:
    """A saved model as a frozen layer. See `static.load_inference_model` for `memory_limit`."""
    return TranslatedLayer(files.load(files.Paths.of(path), memory_limit))
