"""Checks an optimizer's options, and sorts its parameters into groups."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from dpt.nn.clip import ClipGradBase
from dpt.static.program import in_dynamic_mode
from dpt.tensor.tensor import Tensor

Parameters: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]] | None
"""Tensors, or groups: dicts with "params" and the options that differ for them."""
WeightDecay: TypeAlias = float | Callable[[Tensor], Tensor] | None
"""A number is the coefficient of an L2Decay."""
Checks: TypeAlias = Mapping[str, Callable[[str, Any], Any]]
"""For an option's name, what is given that name and a value, and returns the value to keep."""


def groups_of(
    parameters: Parameters, defaults: Mapping[str, Any], checks: Checks
) -> list[dict[str, Any]]:
    """Each group with all options. Its "learning_rate", if any, is a factor on the optimizer's."""
    if parameters is None:
        if in_dynamic_mode():
            raise ValueError("An optimizer needs parameters=, such as model.parameters().")
        return []
    if isinstance(parameters, Tensor | Mapping):
        raise TypeError("parameters must be a list of tensors; wrap a single one in [...].")
    listed = _listed(parameters)
    if not listed or not all(isinstance(x, Mapping) for x in listed):
        listed = [{"params": listed}]
    groups = [_group(given, defaults, checks) for given in listed]
    seen: set[Tensor] = set()
    for parameter in (x for group in groups for x in group["params"]):
        if parameter in seen:
            raise ValueError(f"{parameter.name!r} is in two parameter groups; keep it in one.")
        seen.add(parameter)
    if not seen:
        raise ValueError(_NOT_PARAMETERS)
    for parameter in (x for group in groups for x in group["params"]):
        parameter._persist()
    return groups


_NOT_PARAMETERS = (
    "parameters must be a non-empty list of leaf tensors, such as model.parameters(). "
    "Layers kept in a plain list are not found; use nn.LayerList."
)


def _listed(parameters: object) -> list[Any]:
    if not isinstance(parameters, Iterable):
        raise TypeError(
            f"parameters must be a list, not {type(parameters).__name__}. The rate comes first, "
            "as in SGD(0.1, parameters=model.parameters())."
        )
    return list(parameters)


def _group(given: Mapping[str, Any], defaults: Mapping[str, Any], checks: Checks) -> dict[str, Any]:
    options = dict(given)
    members = options.pop("params", None)
    if members is None or not options.keys() <= {"learning_rate", *defaults}:
        raise ValueError(
            f"A parameter group has 'params' and any of {['learning_rate', *defaults]}, "
            f"but this one has {list(given)}."
        )
    members = [members] if isinstance(members, Tensor) else _listed(members)
    if not all(isinstance(x, Tensor) and x.is_leaf for x in members):
        raise ValueError(_NOT_PARAMETERS)
    return {**defaults, **checked(options, checks), "params": list(dict.fromkeys(members))}


def checked(options: Mapping[str, Any], checks: Checks) -> dict[str, Any]:
    checks = {"grad_clip": _clip, "weight_decay": _decay, **checks}
    return {name: checks.get(name, non_negative)(name, value) for name, value in options.items()}


def _clip(name: str, clip: object) -> ClipGradBase | None:
    if clip is not None and not isinstance(clip, ClipGradBase):
        raise TypeError(f"{name} must be such as nn.ClipGradByGlobalNorm(1), not {clip!r}.")
    return clip


def _decay(name: str, decay: WeightDecay) -> WeightDecay:
    return decay if decay is None or callable(decay) else non_negative(name, decay)


def flag(name: str, value: object) -> bool:
    return bool(value)


def below_one(name: str, number: float) -> float:
    if non_negative(name, number) >= 1:
        raise ValueError(f"{name} must be below 1, but is {number}.")
    return float(number)


def non_negative(name: str, number: float) -> float:
    if not hasattr(number, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(number).__name__}.{_hint(number)}")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {number}.")
    return float(number)


def _hint(misplaced: object) -> str:
    """For the arguments in PyTorch's order, and for 1e-3, which YAML reads as text."""
    if isinstance(misplaced, str):
        return " Convert it with float(...)."
    if isinstance(misplaced, Iterable):
        return " Pass the parameters by keyword: parameters=model.parameters()."
    if hasattr(misplaced, "clear_grad"):
        return " A schedule takes no optimizer: give it to the optimizer as its learning_rate."
    return ""


def positive(name: str, number: float) -> float:
    if not number > 0:
        raise ValueError(f"{name} must be positive, but is {number}.")
    return number
