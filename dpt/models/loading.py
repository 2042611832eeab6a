"""Chooses a model's family and head from its config, and builds it."""

import copy
import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from dpt.checkpoint.index import read_json
from dpt.inference import ModelError
from dpt.models import weights
from dpt.models.bert import Bert
from dpt.models.config import (
    LARGEST_SIZE,
    Off,
    Rule,
    Settings,
    checked,
    list_of,
    one_of,
    optional,
    parse,
    whole,
)
from dpt.models.distilbert import DistilBert
from dpt.models.generation_options import defaults_in
from dpt.models.gpt2 import Gpt2
from dpt.models.llama import Llama
from dpt.models.pretrained import (
    ANSWERS,
    CLASSIFICATIONS,
    FEATURES,
    GENERATION,
    MASKS,
    PretrainedModel,
)
from dpt.models.resnet import ResNet, TimmResNet
from dpt.models.roberta import Roberta, XlmRoberta
from dpt.models.sources import GENERATION_CONFIG, Source
from dpt.models.vit import Vit

Family = type[PretrainedModel]

_MOST_LABELS = 2**20
# Entries of a config that a caller cannot change, since that would do nothing.
_REMEDIES = {
    **dict.fromkeys(["dtype", "torch_dtype"], "Call astype on the model"),
    **dict.fromkeys(["output_hidden_states", "output_attentions"], "Add a hook to the layer"),
    "architectures": "Pass a task",
    "model_type": "It says what the weights are",
}

FAMILIES: dict[str, Family] = {
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
    "distilbert": DistilBert,
    "gpt2": Gpt2,
    "llama": Llama,
    "resnet": ResNet,
    "vit": Vit,
}


def _are_labels(labels: Any) -> bool:
    return isinstance(labels, dict) and all(
        str(number).isdecimal() and isinstance(label, str | int) for number, label in labels.items()
    )


@dataclass(frozen=True)
class CommonConfig:
    """The options that any family's config may have."""

    architectures: Annotated[
        list[str] | None, optional(list_of(Rule(lambda x: isinstance(x, str), "a name"), 16))
    ] = None
    id2label: Annotated[Any, optional(Rule(_are_labels, "a dict from numbers to labels"))] = None
    num_labels: Annotated[int | None, optional(whole(0, LARGEST_SIZE))] = None
    num_classes: Annotated[int | None, optional(whole(0, LARGEST_SIZE))] = None
    auto_map: Annotated[
        Any, Rule(lambda x: not x, "absent, since it never runs a model's code")
    ] = None
    quantization_config: Off = None
    pruned_heads: Off = None
    per_layer_config: Off = None
    add_cross_attention: Off = None
    is_encoder_decoder: Off = None


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    num_labels: int | None = None,
    task: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> PretrainedModel:
    """Load a BERT, RoBERTa, DistilBERT, GPT-2, Llama, ResNet or ViT from Hugging Face's files.

    The model is in inference mode, so call `train()` before tuning it. Its weights have the default
    float type, whichever they were saved in.

    Args:
        source: A folder, or a name on the Hub such as "FacebookAI/roberta-base".
        num_labels: Gives the model a new head that classifies each text or image, unless it has
            one for so many labels already. Without it, the model has the head it was saved with.
        task: The kind of head, such as "token-classification". See `PretrainedModel`.
        revision: A branch, tag or commit on the Hub.
        **options: Entries of config.json to replace, such as `hidden_dropout_prob=0`.

    Example:
        >>> config = {"model_type": "bert", "num_hidden_layers": 1, "hidden_size": 12}
        >>> dpt.models.from_config(config).save_pretrained("encoder")
        >>> model = dpt.models.from_pretrained("encoder", num_labels=2)
        >>> model([[101, 2023, 102, 0]], attention_mask=[[1, 1, 1, 0]]).shape
        [1, 2]
    """
    files = Source(source, revision)
    family = _family_of(files.settings)
    saved_task, saved_count = _saved_head(family, files.settings)
    model = _build(family, files.settings, num_labels, task, options)
    count = len(model.config.get("id2label") or ())
    is_other = model.task != saved_task or (model.task != ANSWERS and count != saved_count)
    is_head_new = is_other and model.task in (*CLASSIFICATIONS, ANSWERS)
    weights.load(model, files.weights(), saved_task, is_head_new)
    if (path := files.folder / GENERATION_CONFIG).exists() and model.task == GENERATION:
        model.generation_config = defaults_in(read_json(path)) | defaults_in(options)
    model._source, model._source_name = files.folder, files.name
    return model.eval()


def from_config(
    config: Settings | str | os.PathLike[str],
    *,
    num_labels: int | None = None,
    task: str | None = None,
    **options: Any,
) -> PretrainedModel:
    """A model with random weights, in training mode. The other arguments are `from_pretrained`'s.

    Args:
        config: A config.json: its contents, its path, its folder, or its model's name on the Hub.
            An option that is left out has the default of `transformers`.

    Example:
        >>> config = {"model_type": "resnet", "depths": [1, 1], "hidden_sizes": [8, 16]}
        >>> dpt.models.from_config(config, num_labels=10)(dpt.ones([4, 3, 32, 32])).shape
        [4, 10]
    """
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        config = read_json(path) if path.suffix == ".json" else Source(config).settings
    model = _build(_family_of(config), config, num_labels, task, options)
    weights.require_room(model)
    weights.randomize(model, model._slots())
    return model


def _family_of(settings: Settings) -> Family:
    if "architecture" in settings and settings.get("model_type") in (None, "timm_wrapper"):
        return TimmResNet
    known = one_of(*FAMILIES)
    rule = Rule(known.allows, f"{known.meaning}. dpt.onnx.load reads other models from ONNX files")
    return FAMILIES[checked("model_type", settings.get("model_type", ""), rule)]


def _saved_head(family: Family, settings: Settings) -> tuple[str | None, int]:
    """The task of the head that a config describes, if dpt has it, and its number of labels."""
    common = parse(CommonConfig, settings)
    if family is TimmResNet:
        given = (common.num_classes, common.num_labels, 1000)
        count = next(x for x in given if x is not None)
        return (_classification_of(family) if count else FEATURES), count
    count = len(common.id2label or ()) or common.num_labels or 2
    if not common.architectures:
        return GENERATION if GENERATION in family._architectures else FEATURES, count
    name = common.architectures[0]
    tasks = {name: task for task, name in family._architectures.items()}
    return (tasks | {"BertForPreTraining": MASKS} if family is Bert else tasks).get(name), count


def _classification_of(family: Family) -> str:
    return next(task for task in CLASSIFICATIONS if task in family._architectures)


def _build(
    family: Family, saved: Settings, num_labels: int | None, task: str | None, options: Settings
) -> PretrainedModel:
    """The model with blank weights, whose config says which head it has."""
    settings = _with_options(family, saved, options)
    saved_task, saved_count = _saved_head(family, saved)
    named = parse(CommonConfig, settings).id2label if "id2label" in options else None
    if named and num_labels not in (None, len(named)):
        raise ValueError(f"num_labels is {num_labels}, but id2label names {len(named)}.")
    num_labels = len(named) if named else num_labels
    task = _chosen_task(family, saved, saved_task, num_labels, task)
    if num_labels is None and task in CLASSIFICATIONS and task != saved_task:
        raise ValueError(f"A new head for {task} needs num_labels.")
    count = saved_count if num_labels is None else operator.index(num_labels)
    if task in CLASSIFICATIONS and not 1 <= count <= _MOST_LABELS:
        raise ModelError(f"num_labels must be from 1 to {_MOST_LABELS:,}, not {count:,}.")
    if (task, count) != (saved_task, saved_count):
        stale = {"id2label", "label2id", "num_labels", "_num_labels", "problem_type"} - {*options}
        settings = {name: value for name, value in settings.items() if name not in stale}
    if task in CLASSIFICATIONS and not settings.get("id2label"):
        settings["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
    elif named:
        settings["id2label"] = {str(number): label for number, label in named.items()}
    settings["architectures"] = [family._architectures[task]]
    return family(settings, task, count)


def _with_options(family: Family, saved: Settings, options: Settings) -> dict[str, Any]:
    saved, options = _without_aliases(family, saved), _without_aliases(family, options)
    if fixed := sorted(options.keys() & _REMEDIES):
        raise TypeError(f"dpt takes no option {fixed[0]!r}. {_REMEDIES[fixed[0]]}.")
    known = {*saved, *family._option_names(), "id2label", "label2id", "problem_type"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"This model's config has no option {unknown[0]!r}. It has {sorted(known)}."
        )
    return saved | copy.deepcopy(options)


def _without_aliases(family: Family, settings: Settings) -> dict[str, Any]:
    """As in `transformers`, an alias overrides the option that it stands for."""
    aliases = family._aliases
    plain = {name: x for name, x in settings.items() if name not in aliases}
    return plain | {aliases[name]: x for name, x in settings.items() if name in aliases}


def _chosen_task(
    family: Family,
    saved: Settings,
    saved_task: str | None,
    num_labels: int | None,
    task: str | None,
) -> str:
    if task is None and num_labels is not None and saved_task not in CLASSIFICATIONS:
        return _classification_of(family)
    tasks = list(family._architectures)
    if (task := task or saved_task) is None:
        raise ModelError(
            f"dpt has no head for the architecture {saved['architectures'][0][:100]!r}. Pass "
            f"num_labels for a new head, or a task from {tasks}."
        )
    if task not in tasks:
        raise ValueError(f"The task {task!r} is not one of this family's, which are {tasks}.")
    if num_labels is not None and task not in CLASSIFICATIONS:
        raise ValueError(f"num_labels is for classification, not for {task}.")
    return task
