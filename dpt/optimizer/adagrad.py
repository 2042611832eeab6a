"""Adagrad: each element's rate falls with the squared gradients that it has seen."""

from collections.abc import Iterable

from dpt.ops.functions import sqrt
from dpt.optimizer.optimizer import Optimizer, WeightDecay, non_negative
from dpt.tensor.dispatch import overwrite
from dpt.tensor.tensor import Tensor


class Adagrad(Optimizer):
    def __init__(
        self,
        learning_rate: float,
        epsilon: float = 1e-6,
        parameters: Iterable[Tensor] | None = None,
        weight_decay: WeightDecay = None,
        *,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        self._epsilon = non_negative("epsilon", epsilon)
        self._initial = non_negative("initial_accumulator_value", initial_accumulator_value)
        super().__init__(learning_rate, parameters, weight_decay)

    def _change(self, parameter: Tensor, gradient: Tensor, rate: Tensor) -> Tensor:
        moment = self._slot(parameter, "moment", self._initial)
        overwrite(moment, moment + gradient * gradient)
        return rate * gradient / (sqrt(moment) + self._epsilon)
