"""Saves and loads LoRA adapters in the files of Hugging Face's `peft`."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from dpt import nn
from dpt.checkpoint.index import StoredArrays
from dpt.inference import ModelError
from dpt.models import lora, weights
from dpt.models.config import Chance, Flag, Off, Positive, Size, one_of, parse
from dpt.models.pretrained import PretrainedModel
from dpt.models.saving import Slot, write_folder
from dpt.models.sources import Source

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_STEM = "base_model.model."


@dataclass(frozen=True)
class AdapterConfig:
    peft_type: Annotated[str, one_of("LORA")] = "LORA"
    r: Size = 8
    lora_alpha: Positive = 8
    lora_dropout: Chance = 0.0
    use_rslora: Flag = False
    use_dora: Off = False
    use_qalora: Off = False
    rank_pattern: Off = None
    alpha_pattern: Off = None
    layer_replication: Off = None
    alora_invocation_tokens: Off = None
    # Other ways to start, such as PiSSA, also change the frozen weights.
    init_lora_weights: Annotated[Any, one_of(True, False, "gaussian", "eva", "orthogonal")] = True


def save_lora(model: nn.Layer, folder: str | os.PathLike[str]) -> None:
    """Write the model's adapters, and any other layers that train, as `peft` reads them.

    Example:
        >>> dpt.models.save_lora(dpt.models.add_lora(nn.Sequential(nn.Linear(4, 4))), "adapter")
        >>> model = dpt.models.load_lora(nn.Sequential(nn.Linear(4, 4)), "adapter")
    """
    if not (adapted := {lora.names_of(model, path)[0]: x for path, x in lora.adapted(model)}):
        raise ValueError("This model has no adapters to save. Call add_lora first.")
    slots = _slots(model)
    trained = {slot.path for slot in slots if not slot.weight.stop_gradient}
    whole = [slot for slot in slots if slot.path in trained]
    arrays = {_STEM + slot.key: slot.stored(lora.merged_weight) for slot in whole}
    saved_whole = {slot.key.rpartition(".")[0] for slot in whole}
    adapter = next(iter(adapted.values())).lora
    adapted = {path: layer for path, layer in adapted.items() if path not in saved_whole}
    for path, layer in adapted.items():
        arrays |= {slot.key: slot.stored() for slot in _adapter_slots(path, layer)}
    config = {
        "peft_type": "LORA",
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout.p,
        "target_modules": list(adapted),
        "modules_to_save": sorted(saved_whole) or None,
        "fan_in_fan_out": not getattr(model, "_stores_transposed", True),
        "base_model_name_or_path": getattr(model, "_source_name", "") or None,
    }
    write_folder(Path(folder).expanduser(), WEIGHTS, arrays, CONFIG, config)


def load_lora(model: lora.L, source: str | os.PathLike[str]) -> lora.L:
    """Give `model` the adapters that `save_lora` or `peft` saved, and return it.

    `source` is a folder or a name on the Hub. The adapters and any layers that were saved with
    them can be trained further, and all else is frozen. If anything does not fit, nothing changes.
    """
    files = Source(source, config=CONFIG)
    config = parse(AdapterConfig, files.settings)
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    with StoredArrays(files.weights(WEIGHTS, companions=())) as stored:
        layers = {
            name: layer
            for path, layer in model.named_sublayers(include_self=True)
            if isinstance(layer, nn.Linear)
            for name in lora.names_of(model, path)
        }
        chosen = {path: x for path, x in layers.items() if _keys(path)[0] in stored}
        whole = [x._replace(key=_STEM + x.key) for x in _slots(model) if _STEM + x.key in stored]
        shapes = {slot.key: slot.stored_shape for slot in whole}
        for path, layer in chosen.items():
            (inputs, outputs), (down, up) = layer.weight.shape, _keys(path)
            shapes |= {down: [config.r, inputs], up: [outputs, config.r]}
        if strays := stored.keys() - shapes.keys():
            raise ModelError(
                f"{stored.path} has {min(strays)[:200]!r}, which this model has no place for. Load "
                "the model that the adapters were trained on, with the same head."
            )
        if not chosen:
            raise ModelError(f"{stored.path} has no adapters.")
        for key, shape in shapes.items():
            weights.require_fit(stored, [key] * (key in stored), key, shape)
        ranks = [(layer, config.r, alpha) for layer in chosen.values()]
        lora.attach(model, ranks, config.lora_dropout, [slot.weight for slot in whole])
        added = [slot for path, layer in chosen.items() for slot in _adapter_slots(path, layer)]
        for slot in (*whole, *added):
            slot.weight.set_value(weights.read(stored, [slot.key], slot))
    return model


def _keys(path: str) -> list[str]:
    return [f"{_STEM}{path}.lora_{letter}.weight" for letter in "AB"]


def _adapter_slots(path: str, layer: Any) -> list[Slot]:
    matrices = zip(_keys(path), (layer.lora.down, layer.lora.up), strict=True)
    return [Slot(key, path, layer.lora, matrix, True) for key, matrix in matrices]


def _slots(model: nn.Layer) -> list[Slot]:
    """The weights outside the adapters, laid out as in PyTorch."""
    if isinstance(model, PretrainedModel):
        return model._slots()
    return [
        Slot(
            f"{path}.{name}", path, layer, weight, isinstance(layer, nn.Linear) and name == "weight"
        )
        for path, layer in model.named_sublayers(include_self=True)
        if not isinstance(layer, lora.Adapter)
        for name, weight in layer.named_parameters(include_sublayers=False)
    ]
