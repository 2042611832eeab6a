"""Transposed convolution, as functions and as layers. It is a convolution's gradient."""

import operator
from typing import ClassVar

from dpt.ir.dims import Dim, Shape
from dpt.nn.convolution import check_channels, plus_bias
from dpt.nn.images import Layout, PaddingLike, Sizes
from dpt.nn.layer import Layer
from dpt.nn.padding import pad_axes
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.volumes import geometry, spread_volumes
from dpt.ops.axes import as_dims
from dpt.ops.casting import as_float, convert
from dpt.ops.convolution import TO_IMAGES, bilinear
from dpt.ops.linalg import factors_of
from dpt.tensor.tensor import Parameter, Tensor, TensorLike


def conv1d_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: PaddingLike = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    output_size: Sizes | None = None,
    data_format: str = "NCL",
) -> Tensor:
    """The transposed convolution of lines. See `conv2d_transpose` for the options.

    Args:
        x: [N, C, L], or [N, L, C] in the format "NLC".
        weight: [C, outputs / groups, length].

    Example:
        >>> F.conv1d_transpose([[[1.0, 2.0]]], [[[1.0, 10.0]]], stride=2).tolist()
        [[[1.0, 10.0, 2.0, 20.0]]]
    """
    options = stride, padding, output_padding, dilation, groups, output_size
    return _spread(Layout("conv1d_transpose", 1, data_format), x, weight, bias, *options)


def conv2d_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: PaddingLike = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    output_size: Sizes | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """The transposed convolution of images: each pixel adds a weighted window to the result.

    Args:
        x: [N, C, H, W], or [N, H, W, C] in the format "NHWC".
        weight: [C, outputs / groups, height, width], in either format.
        bias: [outputs].
        stride: The distance between two windows in the result.
        padding: What to cut from the result's sides, in any form that `conv2d` takes.
        output_padding: What to add at the end of each axis. It must be less than the stride or
            the dilation.
        dilation: The distance between two pixels of a window.
        groups: Into how many parts the channels are split, each with its own outputs.
        output_size: The result's height and width, in place of `output_padding`.

    Returns:
        [N, outputs, H', W'], where H' is `(H - 1) * stride + dilation * (height - 1) + 1`, less the
        padding of both sides, plus `output_padding`.

    Example:
        >>> F.conv2d_transpose(dpt.rand([8, 4, 5, 5]), dpt.rand([4, 6, 2, 2]), stride=2).shape
        [8, 6, 10, 10]
    """
    options = stride, padding, output_padding, dilation, groups, output_size
    return _spread(Layout("conv2d_transpose", 2, data_format), x, weight, bias, *options)


def conv3d_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: PaddingLike = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    output_size: Sizes | None = None,
    data_format: str = "NCDHW",
) -> Tensor:
    """The transposed convolution of volumes. See `conv2d_transpose` for the options.

    Args:
        x: [N, C, D, H, W], or [N, D, H, W, C] in the format "NDHWC".
        weight: [C, outputs / groups, depth, height, width].

    Example:
        >>> F.conv3d_transpose(dpt.rand([2, 4, 3, 5, 5]), dpt.rand([4, 6, 2, 2, 2]), stride=2).shape
        [2, 6, 6, 10, 10]
    """
    options = stride, padding, output_padding, dilation, groups, output_size
    return _spread(Layout("conv3d_transpose", 3, data_format), x, weight, bias, *options)


def _spread(
    layout: Layout,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Sizes,
    padding: PaddingLike,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int,
    output_size: Sizes | None,
) -> Tensor:
    x, weight, half = factors_of(x, weight)
    x, weight, groups = as_float(x), as_float(weight), operator.index(groups)
    images, dtype = layout.to_images(x), half or x.dtype

    def misfit() -> str:
        return f"{layout.name}: an input of shape {x.shape} and a weight of shape {weight.shape}"

    if weight.ndim != x.ndim:
        raise ValueError(f"{misfit()} must have as many axes.")
    if groups < 1 or images.dims[-1] != weight.dims[0] or weight.shape[0] % groups:
        raise ValueError(
            f"{misfit()} do not fit with groups={groups} and format {layout.data_format!r}. The "
            "weight is [channels, outputs / groups, ...], and groups must divide the channels."
        )
    filters, options = layout.to_filters(weight), (weight.shape[2:], stride, padding, dilation)
    plane = layout.windows(images, *options)
    least = plane.least_size(images.dims[-3:-1])[-layout.axes :]
    if layout.axes == 3:
        depth = layout.depth_windows(images, *options)
        least = depth.least_size(images.dims[1:3])[0], *least
    size = _output_size(layout, least, stride, dilation, output_padding, output_size)
    if any(isinstance(n, int) and n < 1 for n in (*size, *images.dims[1:-1])):
        raise ValueError(f"{misfit()} leave no result with padding {padding}.")

    if output_size is None:  # each whole stride of output padding holds one more window, of zeros
        extras = zip(_extra(layout, output_padding), layout.each("stride", stride), strict=True)
        first = images.ndim - 1 - layout.axes
        sides = {axis: (0, extra // step) for axis, (extra, step) in enumerate(extras, first)}
        images = pad_axes(images, sides, "constant")
    if layout.axes == 3:
        y = spread_volumes(images, filters, size, depth, plane, groups, dtype)
    else:
        size = (1, *size)[-2:]
        y = bilinear(TO_IMAGES, images, filters, dtype, size=size, **geometry(plane), groups=groups)
    return layout.from_images(convert(plus_bias(layout, y, weight, bias), dtype))


def _extra(layout: Layout, output_padding: Sizes) -> list[int]:
    return layout.each("output_padding", output_padding, least=0)


def _output_size(
    layout: Layout,
    least: Shape,
    stride: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
    output_size: Sizes | None,
) -> Shape:
    extras, strides = _extra(layout, output_padding), layout.each("stride", stride)
    if output_size is None:
        if any(map(operator.ge, extras, map(max, strides, layout.each("dilation", dilation)))):
            raise ValueError(
                f"{layout.name}: output_padding {output_padding} must be less than the stride "
                f"{stride} or the dilation {dilation}."
            )
        return tuple(map(operator.add, least, extras))
    if any(extras):
        raise ValueError(f"{layout.name} takes either an output_size or an output_padding.")
    size = as_dims(output_size)
    size *= layout.axes if len(size) == 1 else 1
    if len(size) != layout.axes or not all(map(_is_reachable, size, least, strides)):
        most = [n + (step - 1) for n, step in zip(least, strides, strict=True)]
        raise ValueError(
            f"{layout.name}: for this input, output_size must be from {list(least)} to {most}, "
            f"not {list(size)}."
        )
    return size


def _is_reachable(size: Dim, least: Dim, stride: int) -> bool:
    """A size that is not known yet is checked by the op."""
    return not isinstance(extra := size - least, int) or 0 <= extra < stride


class _ConvTranspose(Layer):
    _axes: ClassVar[int]
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: PaddingLike = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        check_channels(type(self).__name__, in_channels, out_channels, groups)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.dilation, self.groups = dilation, groups
        self.data_format = data_format or ("NCL", "NCHW", "NCDHW")[self._axes - 1]
        window = self._layout().each("kernel_size", kernel_size)
        shape = [in_channels, out_channels // groups, *window]
        self.weight = self.create_parameter(shape, weight_attr)
        self.bias = None
        if bias_attr is not False:
            self.bias = self.create_parameter([out_channels], bias_attr, is_bias=True)

    def _layout(self) -> Layout:
        return Layout(type(self).__name__, self._axes, self.data_format)

    def forward(self, x: TensorLike, output_size: Sizes | None = None) -> Tensor:
        """An `output_size` takes the place of the layer's `output_padding`."""
        extra = self.output_padding if output_size is None else 0
        options = self.stride, self.padding, extra, self.dilation, self.groups, output_size
        return _spread(self._layout(), x, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        inputs, outputs, *window = self.weight.shape
        names = ("stride", "padding", "output_padding", "dilation", "groups", "data_format")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{inputs}, {outputs * self.groups}, kernel_size={window}, {options}"


class Conv1DTranspose(_ConvTranspose):
    """The transposed convolution of lines, [N, C, L]. See `functional.conv2d_transpose`.

    Attributes:
        weight: [in_channels, out_channels / groups, length].
        bias: [out_channels], or None.

    Example:
        >>> nn.Conv1DTranspose(4, 6, 4, stride=2, padding=1)(dpt.rand([8, 4, 5])).shape
        [8, 6, 10]
    """

    _axes = 1

    def __init__(  # in Paddle, this one alone has its groups before its dilation
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: PaddingLike = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        data_format: str = "NCL",
    ) -> None:
        options = stride, padding, output_padding, dilation, groups, weight_attr, bias_attr
        super().__init__(in_channels, out_channels, kernel_size, *options, data_format)


class Conv2DTranspose(_ConvTranspose):
    """The transposed convolution of images, [N, C, H, W]. See `functional.conv2d_transpose`.

    Attributes:
        weight: [in_channels, out_channels / groups, height, width].
        bias: [out_channels], or None.

    Example:
        >>> layer = nn.Conv2DTranspose(4, 6, 2, stride=2)
        >>> layer(dpt.rand([8, 4, 5, 5])).shape
        [8, 6, 10, 10]
        >>> layer(dpt.rand([8, 4, 5, 5]), output_size=[11, 10]).shape
        [8, 6, 11, 10]
    """

    _axes = 2


class Conv3DTranspose(_ConvTranspose):
    """The transposed convolution of volumes, [N, C, D, H, W]. See `functional.conv2d_transpose`.

    Attributes:
        weight: [in_channels, out_channels / groups, depth, height, width].
        bias: [out_channels], or None.

    Example:
        >>> nn.Conv3DTranspose(4, 6, 2, stride=2)(dpt.rand([2, 4, 3, 5, 5])).shape
        [2, 6, 6, 10, 10]
    """

    _axes = 3
