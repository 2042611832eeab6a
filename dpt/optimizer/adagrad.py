"""Adagrad: each element's rate falls with the squared gradients that it has seen."""

from dpt.nn.clip import ClipGradBase
from dpt.ops.functions import sqrt
from dpt.optimizer.optimizer import Optimizer
from dpt.optimizer.scheduler import LRScheduler
from dpt.optimizer.settings import Parameters, WeightDecay
from dpt.optimizer.update import Options, Update
from dpt.tensor.tensor import Tensor


class Adagrad(Optimizer):
    """Divides each element's rate by the root of the sum of its squared gradients so far.

    See `Optimizer` for the other arguments.

    Args:
        epsilon: Added to that root.
        initial_accumulator_value: Where the sum starts.

    Example:
        >>> table = nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = dpt.optimizer.Adagrad(0.1, parameters=table.parameters())
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        *,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
            initial_accumulator_value=initial_accumulator_value,
        )

    def _skips_unused_rows(self, parameter: Tensor, options: Options) -> bool:
        return True

    def _change(self, update: Update, options: Options) -> Tensor:
        gradient, initial = update.gradient, options["initial_accumulator_value"]
        moment = update.accumulate("moment", 1, gradient * gradient, initial)
        return update.rate * gradient / (sqrt(moment) + options["epsilon"])
