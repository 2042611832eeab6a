"""Gradient descent, with and without momentum."""

from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay, flag
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class SGD(Optimizer):
    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay=weight_decay, grad_clip=grad_clip)

    def _skips_unused_rows(self, parameter: Tensor, options: Options) -> bool:
        return True

    def _change(self, update: Update, options: Options) -> Tensor:
        return update.rate * update.gradient


class Momentum(Optimizer):
    _checks: ClassVar = {"use_nesterov": flag}

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        momentum: float = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            momentum=momentum,
            use_nesterov=use_nesterov,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
        )

    def _change(self, update: Update, options: Options) -> Tensor:
        gradient, momentum = update.gradient, options["momentum"]
        velocity = update.accumulate("velocity", momentum, gradient)
        return update.rate * (
            gradient + momentum * velocity if options["use_nesterov"] else velocity
        )
