"""The leaky ReLU whose slopes are learned."""

from dpt.ir.dims import may_equal
from dpt.nn.affine import narrowed
from dpt.nn.initializer import Constant
from dpt.nn.layer import Layer
from dpt.nn.normalization import channel_axis
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.casting import as_float
from dpt.ops.logic import where
from dpt.ops.shapes import reshape_exactly
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


def prelu(x: TensorLike, weight: TensorLike, data_format: str = "NCHW") -> Tensor:
    """`x` where it is positive, and `weight * x` elsewhere.

    Args:
        x: Any shape for one slope; otherwise [N, C, ...], or with the channels last if
            `data_format` says so.
        weight: One slope, or one for each channel, [C].

    Example:
        >>> F.prelu([[-2.0, -2.0], [3.0, 3.0]], [0.5, 0.25]).tolist()
        [[-1.0, -0.5], [3.0, 3.0]]
    """
    x, weight = as_float(x), as_tensor(weight)
    channel = channel_axis("prelu", x, data_format)
    if weight.dims in ((), (1,)):
        slopes = reshape_exactly(weight, ())
    elif x.ndim > 1 and weight.ndim == 1 and may_equal(weight.dims[0], x.dims[channel]):
        slopes = reshape_exactly(weight, weight.dims + (1,) * (x.ndim - 1 - channel))
    else:
        raise ValueError(
            f"prelu: an input of shape {x.shape} and format {data_format!r} needs one slope, or "
            f"one for each channel, not a weight of shape {weight.shape}."
        )
    return narrowed(where(x > 0, x, slopes * where(x > 0, 0, x)), x)


class PReLU(Layer):
    """A leaky ReLU whose slopes are learned. They are its parameter `_weight`, [num_parameters].

    Args:
        num_parameters: 1, or the number of channels.
        init: What the slopes start at.
        weight_attr: A `ParamAttr` or an initializer for them.
        data_format: Where the channels are, as in "NCHW" or "NHWC".

    Example:
        >>> nn.PReLU()(dpt.to_tensor([-2.0, 3.0])).tolist()
        [-0.5, 3.0]
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        weight_attr: ParamAttrLike = None,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        self.data_format = data_format
        self._weight = self.create_parameter(
            [num_parameters], weight_attr, default_initializer=Constant(init)
        )

    def forward(self, x: TensorLike) -> Tensor:
        return prelu(x, self._weight, self.data_format)

    def extra_repr(self) -> str:
        return f"num_parameters={self._weight.size}, data_format={self.data_format}"
