"""Normalization over each sample's last axes."""

import math
from collections.abc import Sequence

from dpt.nn.affine import Affine, check_vectors, narrowed
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.casting import as_float, clone, promote, widened
from dpt.ops.row_norms import ROW_NORM
from dpt.ops.shapes import broadcast_to, reshape, reshape_exactly
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor, TensorLike


def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """`x` standardized to mean 0 and variance 1 over its last axes, then scaled and shifted.

    Args:
        x: [..., *normalized_shape].
        normalized_shape: The sizes of those axes, or of the last one.
        weight: A factor for each of their elements.
        bias: A term for each of them.
        epsilon: Added to the variance.

    Example:
        >>> F.layer_norm(dpt.to_tensor([[10.0, 20.0]]), 2).numpy().round(3)
        array([[-1.,  1.]], dtype=float32)
    """
    return _normalized("layer_norm", x, normalized_shape, weight, bias, epsilon)


def rms_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """`x` divided by the root of its mean square over the last axes, then scaled.

    Its arguments are those of `layer_norm`.
    """
    return _normalized("rms_norm", x, normalized_shape, weight, None, epsilon)


def _normalized(
    name: str,
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None,
    bias: TensorLike | None,
    epsilon: float,
) -> Tensor:
    values, shape = as_float(x), _listed(normalized_shape)
    if not shape or values.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: the input's shape {values.shape} must end with {shape}.")
    width = math.prod(shape)
    check_vectors(name, values, width, weight=weight, bias=bias)
    wide, scale, shift = promote(
        widened(values),
        1 if weight is None else reshape(weight, [width]),
        0 if bias is None else reshape(bias, [width]),
    )
    rows = reshape_exactly(wide, (*wide.dims[: -len(shape)], width))
    # The kernel reads dense vectors, and would otherwise be prepared again for a copy at each run.
    vectors = (widened(y if y.ndim else clone(broadcast_to(y, [width]))) for y in (scale, shift))
    attrs = {"epsilon": float(epsilon), "centered": name == "layer_norm"}
    result = apply(ROW_NORM, widened(rows), *vectors, **attrs)
    return narrowed(reshape_exactly(result, wide.dims), values)


def _listed(shape: int | Sequence[int]) -> list[int]:
    return list(shape) if isinstance(shape, Sequence) else [shape]


class _OverLastAxes(Affine):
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

    def extra_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, epsilon={self.epsilon}"


class LayerNorm(_OverLastAxes):
    """Standardizes the last axes of its input, then scales and shifts each element.

    Args:
        normalized_shape: The sizes of those axes, or of the last one.
        epsilon: Added to the variance.
        weight_attr: A `ParamAttr` or an initializer for the weight, or False for none.
        bias_attr: The same for the bias.

    Attributes:
        weight: A flat vector with an entry for each normalized element, starting at 1.
        bias: The same, starting at 0.

    Example:
        >>> nn.LayerNorm(16)(dpt.ones([8, 5, 16])).shape
        [8, 5, 16]
    """

    def forward(self, input: TensorLike) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.epsilon)


class RMSNorm(_OverLastAxes):
    """Divides the last axes of its input by their root mean square, then scales each element.

    Its arguments are those of `LayerNorm`.

    Attributes:
        weight: As in `LayerNorm`.
        bias: None.

    Example:
        >>> nn.RMSNorm(2)(dpt.to_tensor([[3.0, -3.0]])).numpy().round(3)
        array([[ 1., -1.]], dtype=float32)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: ParamAttrLike = None,
    ) -> None:
        super().__init__(normalized_shape, epsilon, weight_attr, bias_attr=False)

    def forward(self, input: TensorLike) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.epsilon)
