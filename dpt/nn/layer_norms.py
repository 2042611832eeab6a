"""Normalization over each sample's last axes."""

import math
from collections.abc import Sequence

from dpt.nn.affine import Affine, check_vectors, narrowed
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.casting import as_float, promote, widened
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
    """Standardize over the last axes, whose sizes are `normalized_shape`."""
    return _normalized("layer_norm", x, normalized_shape, weight, bias, epsilon)


def rms_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Divide by the root of the mean square over the last axes, of sizes `normalized_shape`."""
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
    vectors = (y if y.ndim else broadcast_to(y, [width]) for y in (widened(scale), widened(shift)))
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
    """See `functional.layer_norm`. The weight and the bias are kept flat."""

    def forward(self, input: TensorLike) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.epsilon)


class RMSNorm(_OverLastAxes):
    """See `functional.rms_norm`. It has no bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: ParamAttrLike = None,
    ) -> None:
        super().__init__(normalized_shape, epsilon, weight_attr, bias_attr=False)

    def forward(self, input: TensorLike) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.epsilon)
