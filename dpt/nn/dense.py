"""The layers of a dense network."""

from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.linalg import linear
from dpt.ops.shapes import flatten
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


class Linear(Layer):
    """x @ weight + bias. With `bias_attr=False` there is no bias."""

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
    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: TensorLike) -> Tensor:
        return flatten(input, self.start_axis, self.stop_axis)


class Identity(Layer):
    def forward(self, input: TensorLike) -> TensorLike:
        return input
