"""Lamb: Adam's direction, at a length that follows each parameter's own."""

from collections.abc import Callable
from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.ops.casting import as_double, convert, widened
from dpt.ops.functions import sqrt
from dpt.ops.logic import where
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, below_one, flag
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class Lamb(Optimizer):
    """For large batches: AdamW's change, scaled to the rate times the parameter's norm.

    See `Optimizer` for the other arguments.

    Args:
        lamb_weight_decay: This multiple of a parameter is added to its change before the scaling.
        beta1: The share of the gradients' mean that an update keeps.
        beta2: Likewise for the mean of their squares.
        epsilon: Added to the root of that mean.
        exclude_from_weight_decay_fn: Given a parameter, says whether it is spared the decay.
        always_adapt: Whether parameters that do not decay are scaled too.

    Example:
        >>> optimizer = dpt.optimizer.Lamb(
        ...     parameters=nn.Linear(4, 2).parameters(),
        ...     exclude_from_weight_decay_fn=lambda parameter: parameter.ndim == 1,
        ... )
    """

    _checks: ClassVar = {"beta1": below_one, "beta2": below_one, "always_adapt": flag}

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        grad_clip: ClipGradBase | None = None,
        exclude_from_weight_decay_fn: Callable[[Tensor], bool] | None = None,
        *,
        always_adapt: bool = False,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            lamb_weight_decay=lamb_weight_decay,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            grad_clip=grad_clip,
            always_adapt=always_adapt,
        )
        self._is_exempt = exclude_from_weight_decay_fn

    def _change(self, update: Update, options: Options) -> Tensor:
        gradient, beta1, beta2 = update.gradient, options["beta1"], options["beta2"]
        mean = update.accumulate("moment1", beta1, (1 - beta1) * gradient)
        square = update.accumulate("moment2", beta2, (1 - beta2) * (gradient * gradient))
        mean = mean / (1 - update.power("beta1_pow_acc", beta1))
        square = square / (1 - update.power("beta2_pow_acc", beta2))
        change, weight = mean / (sqrt(square) + options["epsilon"]), widened(update.parameter)
        is_exempt = self._is_exempt is not None and self._is_exempt(update.parameter)
        if decay := 0 if is_exempt else options["lamb_weight_decay"]:
            change = change + decay * weight
        elif not options["always_adapt"]:
            return update.rate * change
        wanted, found = (sqrt((as_double(x) ** 2).sum()) for x in (weight, change))
        trust = where((wanted > 0) & (found > 0), wanted / found, 1)
        return convert(update.rate * trust, change.dtype) * change
