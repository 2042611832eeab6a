"""Gradient descent, with and without momentum."""

from collections.abc import Iterable

from dpt.optimizer.optimizer import Optimizer, WeightDecay, non_negative
from dpt.tensor.dispatch import overwrite
from dpt.tensor.tensor import Tensor


class SGD(Optimizer):
    def __init__(
        self,
        learning_rate: float = 0.001,
        parameters: Iterable[Tensor] | None = None,
        weight_decay: WeightDecay = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay)

    def _change(self, parameter: Tensor, gradient: Tensor, rate: Tensor) -> Tensor:
        return rate * gradient


class Momentum(Optimizer):
    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Tensor] | None = None,
        use_nesterov: bool = False,
        weight_decay: WeightDecay = None,
    ) -> None:
        self._momentum, self._use_nesterov = non_negative("momentum", momentum), use_nesterov
        super().__init__(learning_rate, parameters, weight_decay)

    def _change(self, parameter: Tensor, gradient: Tensor, rate: Tensor) -> Tensor:
        velocity = self._slot(parameter, "velocity")
        overwrite(velocity, self._momentum * velocity + gradient)
        return rate * (gradient + self._momentum * velocity if self._use_nesterov else velocity)
