"""Normalization within one sample: of each channel over its pixels, and across nearby channels."""

import operator
from typing import ClassVar

from dpt.ir.dims import product
from dpt.nn.affine import affine, check_vectors, narrowed
from dpt.nn.initializer import Constant
from dpt.nn.layer import Layer
from dpt.nn.normalization import channel_axis
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.stateless import UnaryLayer
from dpt.ops.casting import as_float, convert, widened
from dpt.ops.functions import rsqrt
from dpt.ops.moments import center, mean_square, wide_mean
from dpt.ops.pooling import WINDOW_SUM
from dpt.ops.shapes import reshape_exactly, transpose
from dpt.ops.windows import to_channels_first, to_channels_last
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


def instance_norm(
    x: TensorLike,
    *,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
    data_format: str = "NCHW",
) -> Tensor:
    """Standardizes each channel of each sample over its pixels. It keeps no running statistics.

    Args:
        x: [N, C, ...], or with the channels last if `data_format` says so.
        weight: A factor for each channel, [C].
        bias: A shift for each channel, [C].
        eps: Added to the variance.

    Example:
        >>> F.instance_norm([[[8.0, 12.0]]]).numpy().round(3).tolist()
        [[[-1.0, 1.0]]]
    """
    x = as_float(x)
    channel = _channel_of("instance_norm", x, data_format)
    check_vectors("instance_norm", x, x.shape[channel], weight=weight, bias=bias)
    pixels = [axis for axis in range(1, x.ndim) if axis != channel]
    centered, _ = center(widened(x), lambda y: wide_mean(y, pixels))
    standard = centered * convert(rsqrt(mean_square(centered, pixels) + eps), centered.dtype)
    shape = [x.shape[channel]] + [1] * (x.ndim - 1 - channel)
    return narrowed(affine(standard, weight, bias, shape), x)


def local_response_norm(
    x: TensorLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "NCHW",
) -> Tensor:
    """Divides each element by `(k + alpha * m) ** beta`, as in AlexNet.

    Args:
        x: [N, C, ...], or with the channels last if `data_format` says so.
        size: `m` is the mean square of so many channels around the element's, at its pixel. Those
            beyond the first and the last count as zeros.

    Example:
        >>> F.local_response_norm([[[3.0], [4.0]]], 2, alpha=2.0, beta=0.5, k=0.0).numpy().round(2)
        array([[[1. ],
                [0.8]]])
    """
    x = as_float(x)
    is_last = _channel_of("local_response_norm", x, data_format) != 1
    if (size := operator.index(size)) < 1:
        raise ValueError(f"local_response_norm: size must be positive, not {size}.")
    wide = transpose(widened(x), to_channels_first(x.ndim)) if is_last else widened(x)
    # As an image, with a row for each channel and a channel for each pixel.
    squares = reshape_exactly(wide * wide, (*wide.dims[:2], 1, product(wide.dims[2:])))
    padding = size // 2, (size - 1) // 2, 0, 0
    sums = apply(WINDOW_SUM, squares, window=(size, 1), stride=(1, 1), padding=padding)
    y = wide / (k + alpha / size * reshape_exactly(sums, wide.dims)) ** beta
    return narrowed(transpose(y, to_channels_last(x.ndim)) if is_last else y, x)


def _channel_of(name: str, x: Tensor, data_format: str) -> int:
    if x.ndim < 3:
        raise ValueError(f"{name} takes samples, channels and pixels, not a shape of {x.shape}.")
    return channel_axis(name, x, data_format)


class _InstanceNorm(Layer):
    _formats: ClassVar[tuple[str, str]]
    """The first is the default."""
    scale: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        *,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        data_format: str | None = None,
    ) -> None:
        if (data_format := data_format or self._formats[0]) not in self._formats:
            raise ValueError(f"data_format must be one of {self._formats}, not {data_format!r}.")
        super().__init__()
        self.num_features, self.epsilon, self.data_format = num_features, epsilon, data_format
        self.scale = self.bias = None
        if weight_attr is not False:
            self.scale = self.create_parameter(
                [num_features], weight_attr, None, False, Constant(1)
            )
        if bias_attr is not False:
            self.bias = self.create_parameter([num_features], bias_attr, is_bias=True)

    def forward(self, input: TensorLike) -> Tensor:
        if (x := as_tensor(input)).ndim != len(self.data_format):
            raise ValueError(
                f"{type(self).__name__} takes {len(self.data_format)} axes, but the input's shape "
                f"is {x.shape}."
            )
        return instance_norm(
            x, weight=self.scale, bias=self.bias, eps=self.epsilon, data_format=self.data_format
        )

    def extra_repr(self) -> str:
        return f"num_features={self.num_features}, epsilon={self.epsilon}"


class InstanceNorm1D(_InstanceNorm):
    """Standardizes each channel of each line, in inputs of [N, C, L].

    Its arguments, `scale` and `bias` are those of `InstanceNorm2D`.

    Example:
        >>> nn.InstanceNorm1D(1)(dpt.to_tensor([[[8.0, 12.0]]])).numpy().round(3).tolist()
        [[[-1.0, 1.0]]]
    """

    _formats = ("NCL", "NLC")


class InstanceNorm2D(_InstanceNorm):
    """Standardizes each channel of each image, in inputs of [N, C, H, W], also after `eval()`.

    Args:
        num_features: The number of channels.
        epsilon: Added to the variance.
        weight_attr: A `ParamAttr` or an initializer for the scale, or False for none.
        bias_attr: The same for the bias.
        data_format: "NCHW", the default, or "NHWC".

    Attributes:
        scale: [num_features], starting at 1.
        bias: [num_features], starting at 0.

    Example:
        >>> nn.InstanceNorm2D(3)(dpt.rand([8, 3, 4, 4])).shape
        [8, 3, 4, 4]
    """

    _formats = ("NCHW", "NHWC")


class InstanceNorm3D(_InstanceNorm):
    """Standardizes each channel of each volume, in [N, C, D, H, W].

    Its arguments, `scale` and `bias` are those of `InstanceNorm2D`.

    Example:
        >>> nn.InstanceNorm3D(3)(dpt.rand([8, 3, 2, 4, 4])).shape
        [8, 3, 2, 4, 4]
    """

    _formats = ("NCDHW", "NDHWC")


class LocalResponseNorm(UnaryLayer, function=local_response_norm):
    """Damps each element by those of nearby channels. See `functional.local_response_norm`.

    Example:
        >>> nn.LocalResponseNorm(5)(dpt.rand([8, 16, 4, 4])).shape
        [8, 16, 4, 4]
    """
