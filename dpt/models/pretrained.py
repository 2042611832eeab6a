"""What all families of pretrained models have in common."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import dpt
from dpt import Tensor, nn
from dpt.checkpoint.writing import Elements
from dpt.models import saving
from dpt.models.config import Settings
from dpt.models.generation import Generator
from dpt.models.generation_options import GenerationOptions, defaults_in
from dpt.models.lora import merged_weight
from dpt.models.padding import is_unaltered
from dpt.models.parts import token_ids, token_mask

FEATURES, TEXT, TOKENS = "feature-extraction", "text-classification", "token-classification"
IMAGES, ANSWERS = "image-classification", "question-answering"
MASKS, GENERATION = "fill-mask", "text-generation"
CLASSIFICATIONS = (TEXT, TOKENS, IMAGES)

_LEAVES = {"_mean": "running_mean", "_variance": "running_var"}


class PretrainedModel(nn.Layer):
    """A model of a published architecture, as `from_pretrained` and `from_config` return it.

    A text model is called as `model(input_ids, attention_mask=None)`, both [batch, length]. It also
    takes `position_ids`, and an encoder takes `token_type_ids`. An image model is called as
    `model(pixel_values)`, [batch, channels, height, width]. The result depends on the task:

    | Task | Result |
    | --- | --- |
    | "feature-extraction" | Hidden states, [batch, length, width]; or a ResNet's feature maps |
    | "text-classification", "image-classification" | Logits, [batch, labels] |
    | "token-classification" | Logits, [batch, length, labels] |
    | "fill-mask", "text-generation" | Logits, [batch, length, vocabulary] |
    | "question-answering" | The logits of the answer's start and of its end, each [batch, length] |

    Attributes:
        config: What `save_pretrained` writes to config.json, such as "id2label", whose keys are
            strings. To change how the model computes, pass the option when it is loaded.
        generation_config: The defaults of `generate`, from generation_config.json or else from
            the config. Changes to it are not saved.
        task: One of the above.
        base: The layer that computes the features. All else is the head.
        skip_padding: Whether a text model may leave out what `attention_mask` marks as padding.
            With True, the head sees hidden states of zeros there. With None, it is left out only
            if nothing can read it: for "text-classification", unless `base` has hooks, or layers
            or code of your own. Results at the tokens are the same in all cases.
    """

    config: dict[str, Any]
    generation_config: dict[str, Any]
    task: str
    base: nn.Layer
    skip_padding: bool | None = None

    _config_class: ClassVar[type]
    _config_names: ClassVar[Mapping[str, str]] = {}
    """The name in config.json of each option that has another in the config class."""
    _aliases: ClassVar[Mapping[str, str]] = {}
    """Other names that `transformers` takes for options, each with the name that it saves."""
    _architectures: ClassVar[Mapping[str, str]]
    """The name of the class in `transformers` for each task."""
    _prefix: ClassVar[str]
    """What the keys of the base begin with in a checkpoint that has a head."""
    _keys: ClassVar[Mapping[str, str]]
    """The checkpoint's path for each layer, with # for numbers and * for the prefix."""
    _unused_keys: ClassVar[str] = "(?!)"
    """A pattern for what checkpoints hold that plays no part in the result."""
    _stores_transposed: ClassVar[bool] = True
    """Whether checkpoints have the base's linear weights as [outputs, inputs]."""

    _initializer_range = 0.02
    _tied_paths: tuple[str, str] | None = None
    """The token embedding, and the output layer that is absent because it uses that weight."""
    _generator: Generator | None = None
    _source: Path | None = None
    _source_name = ""

    def __init__(self, settings: Settings, task: str, num_labels: int) -> None:
        super().__init__()
        self.config, self.task = dict(settings), task
        self.generation_config = defaults_in(settings)

    def generate(self, input_ids: Any, attention_mask: Any = None, **options: Any) -> Tensor:
        """Continue each row's text, with the options that `transformers` has for that.

        Dropout is off, whatever the mode. It runs in this process alone, so one rank may call it.

        Args:
            input_ids: The prompts, [batch, length], padded on either side.
            attention_mask: 0 for padding. Without it, `pad_token_id` marks the padding, unless
                that also ends a text.
            **options: Those below. One that is left out has its value in `generation_config`, or
                else the one shown.

        | Option | Meaning |
        | --- | --- |
        | `max_new_tokens=20` | The most tokens to add |
        | `do_sample=False` | Whether to draw each token, following `dpt.seed`, or take the best |
        | `temperature=1.0` | Divides the logits before a draw |
        | `top_k=50` | Only so many of the likeliest tokens are drawn from. 0 or None is all |
        | `top_p=1.0` | And of those, only the fewest whose chances add up to this |
        | `repetition_penalty=1.0` | Lowers the logits of the row's earlier tokens by this factor |
        | `eos_token_id=None` | The token, or a list of those, after which a row is finished |
        | `pad_token_id=None` | Fills a finished row. By default, the first `eos_token_id` |

        Returns:
            `input_ids` and then the new tokens, [batch, length + the most that a row got].

        Example:
            >>> config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "vocab_size": 9}
            >>> dpt.models.from_config(config).generate([[4, 7]], max_new_tokens=3).shape
            [1, 5]
        """
        if self._generator is None:
            raise TypeError(f"generate needs a model for {GENERATION}, not for {self.task}.")
        chosen = GenerationOptions.of(self.generation_config, options)
        return self._generator.generate(self, input_ids, attention_mask, chosen)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `from_pretrained` and the `transformers` library load.

        It has the config, the weights with any LoRA adapters merged in, and the tokenizer's or the
        image processor's files if the model came with them. The model stays as it is.

        Example:
            >>> config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "vocab_size": 9}
            >>> dpt.models.from_config(config).save_pretrained("tuned")
            >>> dpt.models.from_pretrained("tuned").task
            'text-generation'
        """
        saving.write_model(Path(folder).expanduser(), self._export(), self.config, self._source)

    def gradient_checkpointing_enable(self) -> None:
        """Have each block run under `dpt.recompute`, which trades time for memory in training.

        Example:
            >>> config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "vocab_size": 9}
            >>> model = dpt.models.from_config(config)
            >>> model.gradient_checkpointing_enable()
            >>> model([[4, 7]]).mean().backward()
        """
        for block in self._blocks():
            vars(block)["forward"] = functools.partial(dpt.recompute, type(block).forward, block)

    def gradient_checkpointing_disable(self) -> None:
        """Have the blocks keep their activations again."""
        for block in self._blocks():
            vars(block).pop("forward", None)

    def _hidden_states(self, input_ids: Any, attention_mask: Any, *others: Any) -> Tensor:
        """Those of a text model."""
        skips = self.skip_padding if attention_mask is not None else False
        if skips is None:
            skips = self.task == TEXT and is_unaltered(self.base)
        if not skips:
            return self.base(input_ids, attention_mask, *others)
        ids, needed = token_ids(input_ids), dpt.to_tensor(False)
        if self.task == TEXT:  # the head reads one position, even if it is padding
            position = self._pooled_position(ids, token_mask(attention_mask, ids))
            needed = dpt.arange(dpt.shape(ids)[1]) == position
        return self.base(ids, attention_mask, *others, needed=needed)

    def _pooled_position(self, ids: Tensor, mask: Any) -> Any:
        """The one that classifies each text. It broadcasts to [batch, 1]."""
        return 0

    def _blocks(self) -> Iterable[nn.Layer]:
        base: Any = self.base
        return base.blocks

    @classmethod
    def _option_names(cls) -> set[str]:
        return {
            cls._config_names.get(x.name, x.name) for x in dataclasses.fields(cls._config_class)
        } - {""}

    def _key_of(self, path: str, has_prefix: bool | None = None) -> str | None:
        """What a checkpoint calls the layer at `path`."""
        has_prefix = self.task != FEATURES if has_prefix is None else has_prefix
        numbers = iter(re.findall(r"(?<=\.)\d+\b", path))
        if (key := self._keys.get(re.sub(r"(?<=\.)\d+\b", "#", path))) is None:
            return None
        key = re.sub("#", lambda _: next(numbers), key)
        return key.replace("*", self._prefix if has_prefix else "")

    def _names_of(self, path: str) -> list[str]:
        """What `transformers` calls the layer at `path`, the current name first."""
        return [self._key_of(path) or path]

    def _slots(self, has_prefix: bool | None = None) -> list[saving.Slot]:
        """Each weight, with the way in which a checkpoint holds it."""
        slots = []
        for path, layer in self.named_sublayers():
            if (key := self._key_of(path, has_prefix)) is None:
                continue
            is_base = path.split(".")[0] == "base"
            turns = isinstance(layer, nn.Linear) and (self._stores_transposed or not is_base)
            for name, weight in layer.named_parameters(include_sublayers=False):
                full_key = f"{key}.{_LEAVES.get(name, name)}"
                slots.append(saving.Slot(full_key, path, layer, weight, turns and name == "weight"))
        return slots

    def _labelling_head(self) -> list[tuple[str, nn.Layer]]:
        """The layers of a head that is made for a task of one's own, and so trains under LoRA."""
        is_own = self.task in (*CLASSIFICATIONS, ANSWERS)
        return [pair for pair in self.named_children() if is_own and pair[0] != "base"]

    def _export(self) -> dict[str, Elements]:
        return {slot.key: slot.stored(merged_weight) for slot in self._slots()}

    def _first_values(self, path: str, weight: Tensor) -> Tensor:
        """What a weight that is not loaded starts as. Biases and norms start as they were built."""
        if weight.ndim < 2:
            return weight
        return dpt.randn(weight.shape, weight.dtype) * self._initializer_range
