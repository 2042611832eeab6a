"""Adadelta: each element moves about as far as it has lately."""

from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.ops.functions import sqrt
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay, below_one
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class Adadelta(Optimizer):
    """Scales each element's gradient by the size of its recent changes over that of its gradients.

    See `Optimizer` for the other arguments.

    Args:
        learning_rate: A factor on that change. The method as published has 1.
        epsilon: Added to both mean squares.
        rho: The share of each that an update keeps.

    Example:
        >>> optimizer = dpt.optimizer.Adadelta(1.0, parameters=nn.Linear(4, 2).parameters())
    """

    _checks: ClassVar = {"rho": below_one}

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            epsilon=epsilon,
            rho=rho,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
        )

    def _change(self, update: Update, options: Options) -> Tensor:
        gradient, rho, epsilon = update.gradient, options["rho"], options["epsilon"]
        square = update.accumulate("avg_squared_grad", rho, (1 - rho) * (gradient * gradient))
        moved = update.previous("avg_squared_update")
        change = sqrt((moved + epsilon) / (square + epsilon)) * gradient
        update.accumulate("avg_squared_update", rho, (1 - rho) * (change * change))
        return update.rate * change
