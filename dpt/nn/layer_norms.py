"""Normalization over each sample's last axes."""

import math
from collections.abc import Sequence

from dpt.nn.affine import Affine, affine, narrowed
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.casting import as_float, widened
from dpt.ops.functions import rsqrt
from dpt.tensor.tensor import Tensor, TensorLike


def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardize over the last axes, whose sizes are `normalized_shape`."""
    values, shape = as_float(x), _listed(normalized_shape)
    if not shape or values.shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm: the input's shape {values.shape} must end with {shape}.")
    wide, axes = widened(values), list(range(-len(shape), 0))
    centered = wide - wide.mean(axes, keepdim=True)
    standard = centered * rsqrt((centered**2).mean(axes, keepdim=True) + epsilon)
    return narrowed(affine(standard, weight, bias, shape), values)


def _listed(shape: int | Sequence[int]) -> list[int]:
    return list(shape) if isinstance(shape, Sequence) else [shape]


class LayerNorm(Affine):
    """See `functional.layer_norm`. The weight and the bias are kept flat."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
    ) -> None:
        shape = _listed(normalized_shape)
        super().__init__(math.prod(shape), weight_attr, bias_attr)
        self.normalized_shape, self.epsilon = shape, epsilon

    def forward(self, input: TensorLike) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.epsilon)

    def extra_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, epsilon={self.epsilon}"
