"""Gradient descent, with and without momentum."""

from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay, flag
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class SGD(Optimizer):
    """Gradient descent: `weight -= learning_rate * gradient`. See `Optimizer` for the arguments.

    Example:
        >>> w = dpt.to_tensor([4.0], stop_gradient=False)
        >>> optimizer = dpt.optimizer.SGD(0.25, parameters=[w])
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> w.tolist()
        [2.0]
    """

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
    """Gradient descent along a velocity: `velocity = momentum * velocity + gradient`.

    See `Optimizer` for the other arguments.

    Args:
        momentum: The share of the velocity that each step keeps.
        use_nesterov: Whether to move by `gradient + momentum * velocity`, which looks ahead.

    Example:
        >>> optimizer = dpt.optimizer.Momentum(0.1, 0.9, nn.Linear(4, 2).parameters())
    """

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
