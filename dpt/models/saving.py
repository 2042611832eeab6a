"""Writes weights and configs as Hugging Face's libraries store them."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpt import Tensor, nn, no_grad
from dpt.checkpoint.index import file_in
from dpt.checkpoint.writing import Elements, write_arrays
from dpt.files import save_atomically
from dpt.models.sources import COMPANIONS, CONFIG, WEIGHTS


class Slot(NamedTuple):
    """One weight of a model, and how a checkpoint holds it."""

    key: str
    path: str
    """That of the layer in the model."""
    layer: nn.Layer
    weight: Tensor
    is_transposed: bool

    @property
    def stored_shape(self) -> list[int]:
        return self.weight.shape[::-1] if self.is_transposed else self.weight.shape

    def stored(self, values: Callable[[nn.Layer, Tensor], Tensor] = lambda _, x: x) -> Elements:
        """`values` is given the layer and the weight, once their turn to be written has come."""

        def read() -> np.ndarray:
            with no_grad():
                array = values(self.layer, self.weight)._peek()
            array = array.astype(self.weight.dtype, copy=False)
            return array.T if self.is_transposed else array

        return Elements(tuple(self.stored_shape), self.weight.dtype, read)


def write_folder(
    folder: Path,
    weights_name: str,
    arrays: Mapping[str, Elements],
    config_name: str,
    config: Mapping[str, Any],
) -> None:
    text = json.dumps(config, indent=2) + "\n"  # first, so that a bad config replaces nothing
    write_arrays(folder / weights_name, arrays, lambda: {"format": "pt"})
    _write_bytes(folder / config_name, text.encode())


def write_model(
    folder: Path, arrays: Mapping[str, Elements], config: Mapping[str, Any], source: Path | None
) -> None:
    dtype = next(iter(arrays.values())).dtype.name
    config = {**config, "dtype": dtype, "torch_dtype": dtype}
    if labels := config.get("id2label"):
        config["label2id"] = {label: int(number) for number, label in labels.items()}
    write_folder(folder, WEIGHTS, arrays, CONFIG, config)
    if source is None or source.resolve() == folder.resolve():
        return
    for name in COMPANIONS:
        try:
            _write_bytes(folder / name, file_in(source / CONFIG, name).read_bytes())
        except FileNotFoundError:
            continue
        except ValueError as error:  # the weights are saved, which matters more
            warnings.warn(str(error), RuntimeWarning, stacklevel=3)


def _write_bytes(path: Path, contents: bytes) -> None:
    def write(draft: Path) -> None:
        draft.write_bytes(contents)

    save_atomically(path, write)
