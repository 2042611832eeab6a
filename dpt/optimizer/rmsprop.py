"""RMSProp: each element's rate is divided by the root of its recent squared gradients."""

from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.ops.functions import sqrt
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay, below_one, flag
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class RMSProp(Optimizer):
    """Divides each element's rate by the root of a running mean of its squared gradients.

    See `Optimizer` for the other arguments.

    Args:
        rho: The share of the running mean that each step keeps.
        epsilon: Added to the mean, under the root.
        momentum: The share of the previous change that is added to each.
        centered: Whether to use the gradients' variance in place of their mean square.

    Example:
        >>> optimizer = dpt.optimizer.RMSProp(0.01, parameters=nn.Linear(4, 2).parameters())
    """

    _checks: ClassVar = {"rho": below_one, "centered": flag}

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            rho=rho,
            epsilon=epsilon,
            momentum=momentum,
            centered=centered,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
        )

    def _change(self, update: Update, options: Options) -> Tensor:
        gradient, rho = update.gradient, options["rho"]
        spread = update.accumulate("mean_square", rho, (1 - rho) * gradient * gradient)
        if options["centered"]:
            mean = update.accumulate("mean_grad", rho, (1 - rho) * gradient)
            spread = spread - mean * mean
        change = update.rate * gradient / sqrt(spread + options["epsilon"])
        return update.accumulate("momentum", options["momentum"], change)
