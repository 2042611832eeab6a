"""A leaky ReLU whose slopes are drawn for the whole batch."""

from dpt.nn.layer import Layer
from dpt.nn.phases import while_training
from dpt.ops.activations import leaky_relu
from dpt.ops.casting import as_float
from dpt.ops.logic import where
from dpt.ops.random import uniform
from dpt.tensor.tensor import Tensor, TensorLike


def rrelu(
    x: TensorLike, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = True
) -> Tensor:
    """`x` where it is positive, and `x` times a random slope elsewhere.

    Args:
        x: Of any shape.
        lower: The least slope; at least 0.
        upper: The greatest slope; at most 1.
        training: If False, every slope is the mean of the two.
    """
    if not 0 <= lower <= upper <= 1:
        raise ValueError(f"rrelu needs 0 <= lower <= upper <= 1, not {lower} and {upper}.")
    values = as_float(x)

    def train() -> Tensor:
        return where(values < 0, values * uniform(values.dims, values.dtype, lower, upper), values)

    def infer() -> Tensor:
        return leaky_relu(values, (lower + upper) / 2)

    return while_training(train, infer) if training else infer()


class RReLU(Layer):
    """A leaky ReLU with random slopes in training. See `functional.rrelu`.

    Example:
        >>> nn.RReLU(0.0, 0.5).eval()([-4.0, 2.0]).tolist()
        [-1.0, 2.0]
    """

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3) -> None:
        super().__init__()
        self.lower, self.upper = lower, upper

    def forward(self, x: TensorLike) -> Tensor:
        return rrelu(x, self.lower, self.upper, self.training)

    def extra_repr(self) -> str:
        return f"lower={self.lower}, upper={self.upper}"
