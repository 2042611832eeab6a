"""What goes into an optimizer's update: the gradients, and the hyperparameters."""

from collections.abc import Iterator
from typing import Any

from dpt.optimizer.optimizer import Optimizer, own_factor
from dpt.tensor.tensor import Tensor
from dpt.testing.tolerances import GRADIENT, HYPERPARAMETER


def inputs_of(
    optimizer: Optimizer, pairs: list[tuple[Tensor, Tensor]]
) -> Iterator[tuple[str, str, Tensor | float]]:
    """Each with its kind and name."""
    groups, stem = optimizer._groups, optimizer._name
    settings: dict[str, Any] = {f"{stem}.learning_rate": optimizer._rate}
    for position, options in enumerate(groups or [optimizer._defaults]):
        owner = f"{stem}.group_{position}" if len(groups) > 1 else stem
        for name, option in options.items():
            settings[f"{owner}.{'rate_factor' if name == 'learning_rate' else name}"] = option
    for parameter, gradient in pairs:
        yield GRADIENT, parameter.name, gradient
        settings[f"{parameter.name}.regularizer"] = getattr(parameter, "regularizer", None)
        if (factor := own_factor(parameter)) != 1:
            settings[f"{parameter.name}.rate_factor"] = float(factor)
    for name, setting in settings.items():
        if isinstance(setting, float | Tensor):
            yield HYPERPARAMETER, name, setting
        elif callable(setting):  # a clip or a regularizer
            for part, number in getattr(setting, "__dict__", {}).items():
                if isinstance(number, int | float | Tensor):
                    yield HYPERPARAMETER, f"{name}.{part}", number
