"""What the norms share: a scale and a shift, and the way back to half precision."""

from dpt.ir.dims import may_equal, product
from dpt.nn.initializer import Constant
from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.casting import convert
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


def check_vectors(name: str, x: Tensor, size: int, **vectors: TensorLike | None) -> None:
    """Raise unless each that is given has `size` elements."""
    for role, vector in vectors.items():
        if vector is not None and not may_equal(product(as_tensor(vector).dims), size):
            raise ValueError(
                f"{name}: an input of shape {x.shape} needs a {role} of {size} elements, not one "
                f"of shape {as_tensor(vector).shape}."
            )


def affine(
    x: Tensor, weight: TensorLike | None, bias: TensorLike | None, shape: list[int]
) -> Tensor:
    scaled = x if weight is None else x * as_tensor(weight).reshape(shape)
    return scaled if bias is None else scaled + as_tensor(bias).reshape(shape)


def narrowed(result: Tensor, x: Tensor) -> Tensor:
    """Back in half precision, if `x` was."""
    return convert(result, x.dtype) if x.dtype.itemsize < dtypes.float32.itemsize else result


class Affine(Layer):
    """A weight that starts at 1 and a bias that starts at 0. An attr of False leaves one out."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, size: int, weight_attr: ParamAttrLike, bias_attr: ParamAttrLike) -> None:
        super().__init__()
        self.weight = self.bias = None
        if weight_attr is not False:
            self.weight = self.create_parameter([size], weight_attr, None, False, Constant(1))
        if bias_attr is not False:
            self.bias = self.create_parameter([size], bias_attr, is_bias=True)
