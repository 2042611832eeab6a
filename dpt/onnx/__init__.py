"""Exports layers and saved models to ONNX. It needs the `onnx` extra."""

import importlib.util
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpt.files import save_atomically
from dpt.inference.layers import saved_layer
from dpt.nn.layer import Layer
from dpt.static.models import files, format
from dpt.static.models.reader import Model, read_model

__all__ = ["convert", "export"]

_OPSET = 17


def export(
    layer: Layer,
    path: str | os.PathLike[str],
    input_spec: Sequence[Any] | None = None,
    opset_version: int = _OPSET,
) -> None:
    """Write what `layer.eval()` computes to `path` + ".onnx". See `jit.save` for `input_spec`.

    Example:
        >>> dpt.onnx.export(nn.Linear(4, 2), "model", [dpt.static.InputSpec([-1, 4])])
    """
    _write(read_model(saved_layer(layer, input_spec), math.inf), path, opset_version)


def convert(
    path_prefix: str | os.PathLike[str], path: str | os.PathLike[str], opset_version: int = _OPSET
) -> None:
    """Write the model that was saved under `path_prefix` to `path` + ".onnx"."""
    _write(files.load(files.Paths.of(path_prefix), format.MEMORY_LIMIT), path, opset_version)


def _write(model: Model, path: str | os.PathLike[str], opset_version: int) -> None:
    if opset_version != _OPSET:
        raise ValueError(f"dpt writes ONNX opset {_OPSET} only, not {opset_version}.")
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("Export to ONNX needs: pip install 'dpt-toolkit[onnx]'.")
    from dpt.onnx.graph import checked_bytes, to_onnx

    content = checked_bytes(to_onnx(model, opset_version))

    def fill(draft: Path) -> None:
        draft.write_bytes(content)

    save_atomically(files.with_suffix(path, ".onnx"), fill)
