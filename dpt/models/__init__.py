"""Pretrained models from Hugging Face's files, and LoRA."""

from dpt.inference import ModelError
from dpt.models.adapters import load_lora, save_lora
from dpt.models.loading import from_config, from_pretrained
from dpt.models.lora import add_lora, merge_lora
from dpt.models.pretrained import PretrainedModel

__all__ = [
    "ModelError",
    "PretrainedModel",
    "add_lora",
    "from_config",
    "from_pretrained",
    "load_lora",
    "merge_lora",
    "save_lora",
]
