"""Convolution in one, two and three dimensions, as functions and as layers."""

import math
import operator
from typing import ClassVar

from dpt.nn.images import Layout, PaddingLike, Sizes
from dpt.nn.initializer import Normal
from dpt.nn.layer import Layer
from dpt.nn.padding import pad_axes
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.volumes import convolve_volumes, count_planes, geometry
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
    """Convolution along one axis. The other arguments are those of `conv2d`.

    Args:
        x: [batch, channels, length].
        weight: [outputs, channels / groups, kernel size], in either format.
        data_format: "NCL" or "NLC".

    Example:
        >>> F.conv1d(dpt.to_tensor([[[1.0, 2.0, 4.0]]]), dpt.ones([1, 1, 2])).tolist()
        [[[3.0, 6.0]]]
    """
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
    """Convolution over the height and width of images.

    Args:
        x: [batch, channels, height, width].
        weight: [outputs, channels / groups, kernel height, kernel width], in either format.
        bias: [outputs].
        stride: The distance between windows: one number, or one for each axis.
        padding: One number, one for each axis, one for each side, "SAME" or "VALID".
        dilation: The distance between a window's elements.
        groups: How many groups the channels form. Each output sees only its own group.
        data_format: "NCHW" or "NHWC".

    Example:
        >>> F.conv2d(dpt.ones([8, 3, 32, 32]), dpt.ones([16, 3, 3, 3]), stride=2, padding=1).shape
        [8, 16, 16, 16]
    """
    layout = Layout("conv2d", 2, data_format)
    return _convolve(layout, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: PaddingLike = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCDHW",
) -> Tensor:
    """The convolution of volumes. Its options are those of `conv2d`, with the depth first.

    Args:
        x: [N, C, D, H, W], or [N, D, H, W, C] in the format "NDHWC".
        weight: [outputs, C / groups, depth, height, width], in either format.
        bias: [outputs].

    Example:
        >>> F.conv3d(dpt.rand([2, 4, 5, 8, 8]), dpt.rand([6, 4, 3, 3, 3]), padding=1).shape
        [2, 6, 5, 8, 8]
    """
    layout = Layout("conv3d", 3, data_format)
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

    def misfit() -> str:
        return f"{layout.name}: an input of shape {x.shape} and a weight of shape {weight.shape}"

    if weight.ndim != x.ndim:
        raise ValueError(f"{misfit()} must have as many axes.")
    if groups < 1 or images.dims[-1] != weight.dims[1] * groups or weight.shape[0] % groups:
        raise ValueError(
            f"{misfit()} do not fit with groups={groups} and format {layout.data_format!r}. The "
            "weight is [outputs, channels / groups, ...], and groups must divide the outputs."
        )
    filters, options = layout.to_filters(weight), (weight.shape[2:], stride, padding, dilation)
    plane, dtype = layout.windows(images, *options), half or x.dtype
    depth = layout.depth_windows(images, *options) if layout.axes == 3 else None
    try:
        plane.counts(images.dims[-3:-1])
        if depth:
            count_planes(depth, images.dims[1])
    except ValueError as error:
        raise ValueError(f"{misfit()} do not fit: {error}.") from None
    if depth:
        y = convolve_volumes(images, filters, depth, plane, groups, dtype)
    else:
        y = bilinear(CONVOLUTION, images, filters, dtype, **geometry(plane), groups=groups)
    return layout.from_images(convert(plus_bias(layout, y, weight, bias), dtype))


def plus_bias(layout: Layout, images: Tensor, weight: Tensor, bias: TensorLike | None) -> Tensor:
    if bias is None:
        return images
    if (bias := as_tensor(bias)).shape != images.shape[-1:]:
        raise ValueError(
            f"{layout.name}: a weight of shape {weight.shape} needs a bias of shape "
            f"{images.shape[-1:]}, not {bias.shape}."
        )
    return images + bias


def check_channels(name: str, in_channels: int, out_channels: int, groups: int) -> None:
    if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"{name}: groups={groups} must divide in_channels={in_channels} and "
            f"out_channels={out_channels}, and all must be positive."
        )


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
        check_channels(name, in_channels, out_channels, groups)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(
                f"{name}: padding_mode must be one of {_PADDING_MODES}, not {padding_mode!r}."
            )
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.padding_mode, self.data_format = padding_mode, data_format or self._format
        window = self._layout().each("kernel_size", kernel_size)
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
            sides = layout.padding(images, window, self.stride, padding, self.dilation)
            first = images.ndim - 1 - self._axes
            pairs = {first + axis: sides[2 * axis : 2 * axis + 2] for axis in range(self._axes)}
            padded = pad_axes(images, pairs, self.padding_mode)
            x, padding = layout.from_images(padded), 0
        options = self.stride, padding, self.dilation, self.groups
        return _convolve(layout, x, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        outputs, inputs, *window = self.weight.shape
        names = ("stride", "padding", "padding_mode", "dilation", "groups", "data_format")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{inputs * self.groups}, {outputs}, kernel_size={window}, {options}"


class Conv1D(_Conv):
    """A convolution over inputs of shape [batch, in_channels, length].

    Its arguments are those of `Conv2D`, and `data_format` is "NCL", the default, or "NLC".

    Attributes:
        weight: [out_channels, in_channels / groups, kernel_size].
        bias: [out_channels], or None.

    Example:
        >>> nn.Conv1D(3, 16, 5)(dpt.ones([8, 3, 100])).shape
        [8, 16, 96]
    """

    _axes, _format = 1, "NCL"


class Conv2D(_Conv):
    """A convolution over images of shape [batch, in_channels, height, width].

    Args:
        in_channels: The input's number of channels.
        out_channels: The result's.
        kernel_size: The window's size: one number, or its height and width.
        stride: The distance between windows: one number, or one for each axis.
        padding: One number, one for each axis, one for each side, "SAME" or "VALID".
        dilation: The distance between a window's elements.
        groups: How many groups the channels form. Each output sees only its own group.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        weight_attr: A `ParamAttr` or an initializer for the weight.
        bias_attr: The same for the bias, or False for none.
        data_format: "NCHW", the default, or "NHWC".

    Attributes:
        weight: [out_channels, in_channels / groups, kernel height, kernel width].
        bias: [out_channels], or None.

    Example:
        >>> nn.Conv2D(3, 16, 3, padding=1)(dpt.ones([8, 3, 32, 32])).shape
        [8, 16, 32, 32]
    """

    _axes, _format = 2, "NCHW"


class Conv3D(_Conv):
    """The convolution of volumes, [N, C, D, H, W]. Its options are those of `Conv2D`.

    Attributes:
        weight: [out_channels, in_channels / groups, depth, height, width].
        bias: [out_channels], or None.

    Example:
        >>> nn.Conv3D(4, 6, 3, padding=1)(dpt.rand([2, 4, 5, 8, 8])).shape
        [2, 6, 5, 8, 8]
    """

    _axes, _format = 3, "NCDHW"
