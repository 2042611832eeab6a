"""Saves a layer for inference."""

import os
from collections.abc import Sequence
from typing import Any

from dpt.inference import files
from dpt.inference.layers import saved_layer
from dpt.nn.layer import Layer

__all__ = ["save"]


def save(
    layer: Layer, path: str | os.PathLike[str], input_spec: Sequence[Any] | None = None
) -> None:
    """Write what `layer.eval()` computes, as `static.save_inference_model` does for a program.

    `input_spec` has an entry for each argument of `forward`: an InputSpec, an example whose shape
    is then fixed, or a Python value to pass as it is.
    """
    files.save(saved_layer(layer, input_spec), files.Paths.of(path))
