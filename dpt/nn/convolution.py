"""Convolution in one and two dimensions, as functions and as layers."""

import math
import operator
from typing import ClassVar

from dpt.nn.images import Layout, PaddingLike, Sizes
from dpt.nn.initializer import Normal
from dpt.nn.layer import Layer
from dpt.nn.padding import pad_axes
from dpt.nn.parameters import ParamAttrLike
from dpt.ops.casting import as_float, convert
from dpt.ops.convolution import CONVOLUTION, bilinear
from dpt.ops.linalg import factors_of
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Parameter, Tensor, TensorLike

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: PaddingLike = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCL",
) -> Tensor:
    """`weight` is [outputs, channels / groups, length], in either format."""
    layout = Layout("conv1d", 1, data_format)
    return _convolve(layout, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: PaddingLike = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    """`weight` is [outputs, channels / groups, height, width], in either format."""
    layout = Layout("conv2d", 2, data_format)
    return _convolve(layout, x, weight, bias, stride, padding, dilation, groups)


def _convolve(
    layout: Layout,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Sizes,
    padding: PaddingLike,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, weight, half = factors_of(x, weight)
    x, weight, groups = as_float(x), as_float(weight), operator.index(groups)
    images = layout.to_images(x)
    misfit = f"{layout.name}: an input of shape {x.shape} and a weight of shape {weight.shape}"
    if weight.ndim != x.ndim:
        raise ValueError(f"{misfit} must have as many axes.")
    if groups < 1 or images.dims[3] != weight.dims[1] * groups or weight.shape[0] % groups:
        raise ValueError(
            f"{misfit} do not fit with groups={groups} and format {layout.data_format!r}. The "
            "weight is [outputs, channels / groups, ...], and groups must divide the outputs."
        )
    filters = layout._replace(data_format="NCHW" if layout.axes == 2 else "NCL").to_images(weight)
    windows = layout.windows(images, weight.shape[2:], stride, padding, dilation)
    try:
        windows.counts(images.dims[1:3])
    except ValueError as error:
        raise ValueError(f"{misfit} do not fit: {error}.") from None
    geometry = {key: item for key, item in windows._asdict().items() if key != "window"}
    dtype = half or x.dtype
    y = bilinear(CONVOLUTION, images, filters, dtype, **geometry, groups=groups)
    if bias is not None:
        if (bias := as_tensor(bias)).shape != weight.shape[:1]:
            raise ValueError(
                f"{layout.name}: a weight of shape {weight.shape} needs a bias of shape "
                f"{weight.shape[:1]}, not {bias.shape}."
            )
        y = y + bias
    return layout.from_images(convert(y, dtype))


class _Conv(Layer):
    _axes: ClassVar[int]
    _format: ClassVar[str]
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: PaddingLike = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if (
            min(in_channels, out_channels, groups) < 1
            or in_channels % groups
            or out_channels % groups
        ):
            raise ValueError(
                f"{name}: groups={groups} must divide in_channels={in_channels} and "
                f"out_channels={out_channels}, and all must be positive."
            )
        if padding_mode not in _PADDING_MODES:
            raise ValueError(
                f"{name}: padding_mode must be one of {_PADDING_MODES}, not {padding_mode!r}."
            )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.padding_mode, self.data_format = padding_mode, data_format or self._format
        window = self._layout().pair("kernel_size", kernel_size)[-self._axes :]
        noise = Normal(0, math.sqrt(2 / (in_channels * math.prod(window))))
        shape = [out_channels, in_channels // groups, *window]
        self.weight = self.create_parameter(shape, weight_attr, default_initializer=noise)
        self.bias = None
        if bias_attr is not False:
            self.bias = self.create_parameter([out_channels], bias_attr, is_bias=True)

    def _layout(self) -> Layout:
        return Layout(type(self).__name__, self._axes, self.data_format)

    def forward(self, x: TensorLike) -> Tensor:
        layout, padding = self._layout(), self.padding
        if self.padding_mode != "zeros":
            images = layout.to_images(as_tensor(x))
            window = self.weight.shape[2:]
            sides = layout.windows(images, window, self.stride, padding, self.dilation).padding
            padded = pad_axes(images, {1: sides[:2], 2: sides[2:]}, self.padding_mode)
            x, padding = layout.from_images(padded), 0
        options = self.stride, padding, self.dilation, self.groups
        return _convolve(layout, x, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        outputs, inputs, *window = self.weight.shape
        names = ("stride", "padding", "padding_mode", "dilation", "groups", "data_format")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{inputs * self.groups}, {outputs}, kernel_size={window}, {options}"


class Conv1D(_Conv):
    """See `functional.conv1d`. The format is "NCL" by default."""

    _axes, _format = 1, "NCL"


class Conv2D(_Conv):
    """See `functional.conv2d`. The format is "NCHW" by default."""

    _axes, _format = 2, "NCHW"
