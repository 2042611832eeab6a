"""Adam, and AdamW, which decays the weights apart from the gradient."""

from collections.abc import Callable
from typing import ClassVar

from dpt.nn.clip import ClipGradBase
from dpt.ops.casting import widened
from dpt.ops.functions import sqrt
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay, below_one, flag
from dpt.optimizer.update import Options, Update
from dpt.tensor.dispatch import unobserved
from dpt.tensor.tensor import Tensor


class _TwoMoments(Optimizer):
    _checks: ClassVar = {"beta1": below_one, "beta2": below_one, "lazy_mode": flag}

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            lazy_mode=lazy_mode,
        )

    def _skips_unused_rows(self, parameter: Tensor, options: Options) -> bool:
        return options["lazy_mode"]

    def _change(self, update: Update, options: Options) -> Tensor:
        return unobserved(_adam, update, options["beta1"], options["beta2"], options["epsilon"])


def _adam(update: Update, beta1: float, beta2: float, epsilon: float) -> Tensor:
    gradient = update.gradient
    mean = update.accumulate("moment1", beta1, (1 - beta1) * gradient)
    square = update.accumulate("moment2", beta2, (1 - beta2) * (gradient * gradient))
    # Both bias corrections are folded into scalars, which saves two divisions an element.
    root = sqrt(1 - update.power("beta2_pow_acc", beta2))
    rate = update.rate * root / (1 - update.power("beta1_pow_acc", beta1))
    return rate * mean / (sqrt(square) + epsilon * root)


class Adam(_TwoMoments):
    """Moves each element by the running mean of its gradient, over the root of its mean square.

    See `Optimizer` for the other arguments.

    Args:
        beta1: The share of the running mean that each step keeps.
        beta2: The same for the mean square.
        epsilon: Added to the root.
        lazy_mode: Whether rows that a sparse gradient lacks keep their weights and moments.

    Example:
        >>> optimizer = dpt.optimizer.Adam(1e-3, parameters=nn.Linear(4, 2).parameters())
    """


class AdamW(_TwoMoments):
    """`Adam` with a weight decay that shrinks the weights directly, apart from the gradient.

    Args:
        weight_decay: Each step takes away this share of a weight, times the learning rate.
        apply_decay_param_fun: Is given a parameter's `name`, and says whether it decays.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> matrices = {p.name for p in model.parameters() if p.ndim > 1}
        >>> optimizer = dpt.optimizer.AdamW(
        ...     parameters=model.parameters(), apply_decay_param_fun=lambda name: name in matrices
        ... )
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: float = 0.01,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(
            learning_rate, beta1, beta2, epsilon, parameters, weight_decay, grad_clip, lazy_mode
        )
        if any(callable(options["weight_decay"]) for options in (self._defaults, *self._groups)):
            raise TypeError("AdamW's weight_decay is a number. For a regularizer, use Adam.")
        self._decays = apply_decay_param_fun

    def _regularizer(self, options: Options) -> None:
        return None

    def _decay(self, parameter: Tensor, options: Options) -> float | None:
        is_exempt = self._decays is not None and not self._decays(parameter.name)
        return None if is_exempt else options["weight_decay"]

    def _skips_unused_rows(self, parameter: Tensor, options: Options) -> bool:
        return options["lazy_mode"] and not self._decay(parameter, options)

    def _change(self, update: Update, options: Options) -> Tensor:
        change = super()._change(update, options)
        if decay := self._decay(update.parameter, options):
            return change + update.rate * decay * widened(update.parameter)
        return change
