"""The layers of a dense network."""

from collections.abc import Sequence

from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.axes import one_axis
from dpt.ops.linalg import linear
from dpt.ops.shapes import flatten, reshape
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


class Linear(Layer):
    """A fully connected layer: `input @ weight + bias`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the result's last axis. Other axes stay as they are.
        weight_attr: A `ParamAttr` or an initializer for the weight.
        bias_attr: The same for the bias, or False for none.

    Attributes:
        weight: [in_features, out_features], which is the transpose of PyTorch's. It starts as
            `XavierUniform` draws it.
        bias: [out_features], starting at 0; or None.

    Example:
        >>> layer = nn.Linear(4, 2)
        >>> layer.weight.shape, layer(dpt.ones([8, 4])).shape
        ([4, 2], [8, 2])
    """

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
    ) -> None:
        super().__init__()
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = None
        if bias_attr is not False:
            self.bias = self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, input: TensorLike) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        inputs, outputs = self.weight.shape
        return f"in_features={inputs}, out_features={outputs}, dtype={self.weight.dtype}"


class Flatten(Layer):
    """Merges the axes from `start_axis` to `stop_axis`: by default, all but the batch's.

    Example:
        >>> nn.Flatten()(dpt.ones([8, 3, 4])).shape
        [8, 12]
    """

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: TensorLike) -> Tensor:
        return flatten(input, self.start_axis, self.stop_axis)


class Unflatten(Layer):
    """A layer that splits one axis into several.

    Args:
        axis: The axis to split.
        shape: The sizes that take its place. One may be -1, for whatever is left.

    Example:
        >>> nn.Unflatten(1, [2, -1])(dpt.ones([4, 6])).shape
        [4, 2, 3]
    """

    def __init__(self, axis: int, shape: Sequence[int]) -> None:
        super().__init__()
        self.axis, self.shape = axis, list(shape)

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        axis = one_axis(self.axis, x.ndim)
        return reshape(x, [*x.dims[:axis], *self.shape, *x.dims[axis + 1 :]])

    def extra_repr(self) -> str:
        return f"axis={self.axis}, shape={self.shape}"


class Identity(Layer):
    """Returns its input. It takes the place of a layer that is left out.

    Example:
        >>> nn.Identity()(dpt.ones([2])).tolist()
        [1.0, 1.0]
    """

    def forward(self, input: TensorLike) -> TensorLike:
        return input
