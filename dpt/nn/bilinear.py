"""A layer that is linear in each of its two inputs."""

from dpt.ir.dims import may_equal, product
from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.linalg import matmul
from dpt.ops.shapes import flatten, reshape_exactly, transpose, unsqueeze
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


def bilinear(
    x1: TensorLike, x2: TensorLike, weight: TensorLike, bias: TensorLike | None = None
) -> Tensor:
    """For each row and each output `k`, `x1 @ weight[k] @ x2 + bias[k]`.

    Args:
        x1: `[batch, in1]`.
        x2: `[batch, in2]`.
        weight: `[outputs, in1, in2]`.
        bias: `[1, outputs]`.

    Returns:
        `[batch, outputs]`.
    """
    a, b, w = as_tensor(x1), as_tensor(x2), as_tensor(weight)
    if not (
        (a.ndim, b.ndim, w.ndim) == (2, 2, 3)
        and all(map(may_equal, (*a.dims, b.dims[1]), (b.dims[0], *w.dims[1:])))
    ):
        raise ValueError(
            f"bilinear: inputs of shapes {a.shape} and {b.shape} do not fit a weight of {w.shape}. "
            "They must be [batch, in1], [batch, in2] and [outputs, in1, in2]."
        )
    outputs, _, width = w.dims
    halfway = matmul(a, flatten(transpose(w, (1, 0, 2)), 1))
    result = (reshape_exactly(halfway, (a.dims[0], outputs, width)) * unsqueeze(b, 1)).sum(2)
    if bias is None:
        return result
    shift = as_tensor(bias)
    if not may_equal(product(shift.dims), outputs):
        raise ValueError(f"bilinear: the bias must have shape {[1, outputs]}, not {shift.shape}.")
    return result + reshape_exactly(shift, (outputs,))


class Bilinear(Layer):
    """For each output `k`, `x1 @ weight[k] @ x2 + bias[k]`.

    Args:
        in1_features: The width of the first input, `[batch, in1_features]`.
        in2_features: The width of the second.
        out_features: The width of the result.
        weight_attr: For the weight, `[out_features, in1_features, in2_features]`.
        bias_attr: For the bias, `[1, out_features]`. False leaves it out.

    Example:
        >>> nn.Bilinear(2, 3, 5)(dpt.ones([4, 2]), dpt.ones([4, 3])).shape
        [4, 5]
    """

    bias: Parameter | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
    ) -> None:
        super().__init__()
        self.weight = self.create_parameter([out_features, in1_features, in2_features], weight_attr)
        self.bias = None
        if bias_attr is not False:
            self.bias = self.create_parameter([1, out_features], bias_attr, is_bias=True)

    def forward(self, x1: TensorLike, x2: TensorLike) -> Tensor:
        return bilinear(x1, x2, self.weight, self.bias)

    def extra_repr(self) -> str:
        outputs, first, second = self.weight.shape
        return f"in1_features={first}, in2_features={second}, out_features={outputs}"
