"""Loads ONNX models as layers, and exports layers and saved models. It needs the `onnx` extra."""

import importlib.util
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dpt.files import save_atomically
from dpt.inference.layers import saved_layer
from dpt.nn.layer import Layer
from dpt.onnx.importing.layer import ImportedLayer
from dpt.static.models import files, format
from dpt.static.models.reader import Model, read_model

__all__ = ["ImportedLayer", "convert", "export", "load"]

_OPSET = 17


def load(
    path: str | os.PathLike[str],
    *,
    also_train: Iterable[str] = (),
    memory_limit: int = format.MEMORY_LIMIT,
) -> ImportedLayer:
    """An ONNX model as a layer, whose weights are trainable parameters.

    A file that is damaged, too large, or uses what dpt lacks raises `inference.ModelError`.

    Args:
        path: The ".onnx" file. Any external data must lie in its folder.
        also_train: The file's names for tensors to train that dpt would take for constants, such
            as a learned temperature. Without it, dpt warns of constants named like parameters.
        memory_limit: The most bytes for the weights, and again for the values of one call.

    Example:
        >>> dpt.onnx.export(nn.Linear(4, 2), "model", [dpt.static.InputSpec([-1, 4])])
        >>> model = dpt.onnx.load("model.onnx")
        >>> model(dpt.ones([8, 4])).shape, [p.shape for p in model.parameters()]
        ([8, 2], [[4, 2], [2]])
    """
    _require_onnx("Loading an ONNX model")
    from dpt.onnx.importing.reader import read

    return ImportedLayer(read(Path(path), memory_limit), also_train, memory_limit)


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


def _require_onnx(purpose: str) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError(f"{purpose} needs: pip install 'dpt-toolkit[onnx]'.")


def _write(model: Model, path: str | os.PathLike[str], opset_version: int) -> None:
    if opset_version != _OPSET:
        raise ValueError(f"dpt writes ONNX opset {_OPSET} only, not {opset_version}.")
    _require_onnx("Export to ONNX")
    from dpt.onnx.graph import checked_bytes, to_onnx

    content = checked_bytes(to_onnx(model, opset_version))

    def fill(draft: Path) -> None:
        draft.write_bytes(content)

    save_atomically(files.with_suffix(path, ".onnx"), fill)
