"""Adamax: Adam with a fading maximum in place of the root of the mean square."""

from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.ops.arithmetic import maximum
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay, below_one
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class Adamax(Optimizer):
    """Divides the mean of each element's recent gradients by the size of the largest of them.

    See `Optimizer` for the other arguments.

    Args:
        beta1: The share of the mean that an update keeps.
        beta2: Likewise for the largest size.
        epsilon: Added to what is kept of that size.

    Example:
        >>> optimizer = dpt.optimizer.Adamax(0.002, parameters=nn.Linear(4, 2).parameters())
    """

    _checks: ClassVar = {"beta1": below_one, "beta2": below_one}

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
        )

    def _change(self, update: Update, options: Options) -> Tensor:
        gradient, beta1 = update.gradient, options["beta1"]
        mean = update.accumulate("moment", beta1, (1 - beta1) * gradient)
        largest = update.advance(
            "inf_norm",
            lambda old: maximum(gradient.abs(), options["beta2"] * old + options["epsilon"]),
            gradient.dtype,
        )
        return update.rate / (1 - update.power("beta1_pow_acc", beta1)) * mean / largest
