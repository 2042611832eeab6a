"""The options of `generate`, and how they choose a token from a row's logits."""

import reprlib
import typing
import warnings
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np

import dpt
from dpt.inference import ModelError
from dpt.models.config import (
    CHANCE,
    LARGEST_SIZE,
    POSITIVE,
    Flag,
    Positive,
    Rule,
    Settings,
    Token,
    optional,
    whole,
)

_TOKEN, _COUNT = whole(0, LARGEST_SIZE), whole(0, 2**63)
_TOKENS = Rule(
    lambda x: all(map(_TOKEN.allows, x if isinstance(x, list | tuple) else [x])),
    "a token's id or a list of them",
)
_OF_SAMPLING = ("temperature", "top_k", "top_p")

# Options of `transformers` that dpt lacks, each with the value at which it changes nothing.
_ABSENT: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "guidance_scale": 1}
_ABSENT |= {"typical_p": 1, "encoder_repetition_penalty": 1, "token_healing": False}
_ABSENT |= dict.fromkeys(["min_length", "min_new_tokens", "min_p", "penalty_alpha"], 0)
_ABSENT |= dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0)
_ABSENT |= dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], 0)
_ABSENT |= dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "stop_strings", "top_h"])
_ABSENT |= dict.fromkeys(["bad_words_ids", "force_words_ids", "sequence_bias", "dola_layers"])
_ABSENT |= dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "max_time"])
_ABSENT |= dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"])


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: Annotated[int | None, optional(_COUNT)] = None
    max_length: Annotated[int | None, optional(_COUNT)] = None
    do_sample: Flag = False
    temperature: Positive = 1.0
    top_k: Annotated[int | None, optional(_COUNT)] = 50
    top_p: Annotated[float | None, optional(CHANCE)] = None
    repetition_penalty: Annotated[float | None, optional(POSITIVE)] = None
    eos_token_id: Annotated[Any, optional(_TOKENS)] = None
    pad_token_id: Token = None

    @classmethod
    def of(cls, defaults: Settings, given: Settings) -> Self:
        if unknown := given.keys() - _RULES.keys():
            raise TypeError(f"generate has no option {min(unknown)!r}. It has {list(_RULES)}.")
        for name, neutral in _ABSENT.items():
            if defaults.get(name) not in (None, [], neutral):
                raise ModelError(
                    f"The model's generation_config sets {name}, which dpt does not implement. To "
                    f"generate without it, `del model.generation_config[{name!r}]`."
                )
        chosen = {name: defaults[name] for name in _RULES if defaults.get(name) is not None}
        chosen |= {name: x.tolist() if hasattr(x, "tolist") else x for name, x in given.items()}
        if given.get("max_length") is not None and "max_new_tokens" not in given:
            chosen["max_new_tokens"] = None
        if not chosen.get("do_sample"):
            chosen = {name: x for name, x in chosen.items() if name not in _OF_SAMPLING}
            if "do_sample" not in given and (idle := [x for x in _OF_SAMPLING if given.get(x)]):
                warnings.warn(f"{idle[0]} has no effect without do_sample=True.", stacklevel=3)
        for name, value in chosen.items():
            if not _RULES[name].allows(value):
                where = "" if name in given else " in the model's generation_config"
                meaning = _RULES[name].meaning.replace("null", "None")
                raise ValueError(f"{name}{where} must be {meaning}, not {reprlib.repr(value)}.")
        return cls(**chosen)

    @property
    def endings(self) -> list[int]:
        return [] if self.eos_token_id is None else np.ravel(self.eos_token_id).tolist()

    def choose(self, logits: np.ndarray, texts: list[np.ndarray]) -> np.ndarray:
        """Each row's next token. `logits` is changed."""
        if (penalty := self.repetition_penalty) is not None:
            for row, text in zip(logits, texts, strict=True):
                row[text] = np.where(row[text] < 0, row[text] * penalty, row[text] / penalty)
        if not self.do_sample:
            return logits.argmax(1)
        return np.array(list(map(self._draw, logits, dpt.rand([len(logits)], "float64").numpy())))

    def _draw(self, logits: np.ndarray, uniform: float) -> int:
        has_top_k = self.top_k and self.top_k < len(logits)
        least = np.partition(logits, -self.top_k)[-self.top_k] if has_top_k else -np.inf  # type: ignore[operator]
        tokens = np.flatnonzero(logits >= least)
        weights = np.exp((logits[tokens].astype(float) - logits.max()) / self.temperature)
        if self.top_p is not None and self.top_p < 1:
            order = np.argsort(-weights)
            totals = np.cumsum(weights[order])
            kept = np.sort(order[: np.searchsorted(totals, self.top_p * totals[-1]) + 1])
            tokens, weights = tokens[kept], weights[kept]
        totals = np.cumsum(weights)
        return tokens[np.searchsorted(totals, uniform * totals[-1], "right")]


_RULES: dict[str, Rule] = {
    name: annotation.__metadata__[0]
    for name, annotation in typing.get_type_hints(GenerationOptions, include_extras=True).items()
}


def defaults_in(settings: Settings) -> dict[str, Any]:
    """The entries of a config that bear on what is generated."""
    return {name: x for name, x in settings.items() if name in _RULES or name in _ABSENT}
