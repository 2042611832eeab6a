"""Convolution and pooling."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import dpt
from dpt import Tensor
from dpt.ir.dims import product
from dpt.nn import functional as F
from dpt.onnx.importing.converters.elementwise import cast
from dpt.onnx.importing.converters.shapes import pad
from dpt.onnx.importing.converters.table import Context, convert_all, converts, option
from dpt.onnx.importing.limits import MOST_TAPS
from dpt.onnx.importing.values import fixed
from dpt.ops.axes import as_shape
from dpt.ops.casting import widened
from dpt.ops.slicing import narrow

Ints = Sequence[int]
_AUTO_PADS = dict.fromkeys(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


class _Axis(NamedTuple):
    """How windows slide along one axis."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def sharing(self, total: int, auto_pad: str) -> "_Axis":
        """With `total` shared out between its ends."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(before=before, after=total - before)

    def rounded_up(self) -> "_Axis":
        """For `ceil_mode`, which adds no window that would start in the padding."""
        return self._replace(after=max(min(self.after + self.stride, self.span) - 1, self.after))


def _given_axes(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[_Axis]:
    count = x.ndim - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads or [0] * 2 * count
    lists = kernel, strides, dilations, pads[:count], pads[count:]
    if count < 1 or {*map(len, lists)} != {count} or min(*kernel, *strides, *dilations) < 1:
        raise ValueError(f"the kernel, strides, dilations and pads do not fit {count} image axes")
    return list(itertools.starmap(_Axis, zip(*lists, strict=True)))


def _axes(x: Tensor, auto_pad: str, *options: Ints) -> list[_Axis]:
    option("auto_pad", auto_pad, _AUTO_PADS)
    axes = _given_axes(x, *options)
    if auto_pad == "NOTSET":
        return axes
    if auto_pad == "VALID":
        return [axis.sharing(0, auto_pad) for axis in axes]
    rests = [
        1 if axis.stride == 1 else (fixed(size, "an image's size") - 1) % axis.stride + 1
        for axis, size in zip(axes, x.dims[2:], strict=True)
    ]
    return [a.sharing(max(a.span - rest, 0), auto_pad) for a, rest in zip(axes, rests, strict=True)]


def _by_rank(x: Tensor, *functions: Callable[..., Any]) -> Callable[..., Any]:
    return option("the number of image axes", x.ndim - 2, dict(enumerate(functions, 1)))


def _sides(axes: Sequence[_Axis]) -> list[int]:
    return [side for axis in axes for side in (axis.before, axis.after)]


def _padded(x: Tensor, axes: Sequence[_Axis], value: float = 0) -> Tensor:
    sides = _sides(axes)
    return pad(x, sides[::2] + sides[1::2], value, range(2, x.ndim), mode="constant")


def _check_kernel(weight: Tensor, kernel_shape: Ints) -> None:
    if kernel_shape and list(kernel_shape) != weight.shape[2:]:
        raise ValueError(f"the weight does not have the kernel_shape {list(kernel_shape)}")


@converts("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Tensor:
    _check_kernel(weight, kernel_shape)
    axes = _axes(x, auto_pad, weight.shape[2:], strides, dilations, pads)
    convolve = _by_rank(x, F.conv1d, F.conv2d, F.conv3d)
    return convolve(x, weight, bias, strides or 1, _sides(axes), dilations or 1, group)


@converts("ConvTranspose")
def transposed_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    """The full result is cropped, or extended where the output's padding is the larger."""
    _check_kernel(weight, kernel_shape)
    option("auto_pad", auto_pad, _AUTO_PADS)
    axes = _given_axes(x, weight.shape[2:], strides, dilations, pads)
    convolve = _by_rank(x, F.conv1d_transpose, F.conv2d_transpose, F.conv3d_transpose)
    y = convolve(x, weight, stride=strides or 1, dilation=dilations or 1, groups=group)
    borders = []
    for i, (axis, extra) in enumerate(zip(axes, output_padding or [0] * len(axes), strict=True)):
        if output_shape:
            total = fixed(y.dims[2 + i], "an image's size") + extra - output_shape[i - len(axes)]
            axis = (
                axis.sharing(total, auto_pad) if total > 0 else axis._replace(before=0, after=total)
            )
        elif auto_pad.startswith("SAME"):
            if (total := axis.span + extra - axis.stride) < 0:
                raise ValueError("with this auto_pad, a stride must not exceed the kernel")
            axis = axis.sharing(total, auto_pad)
        borders.append(axis._replace(before=-axis.before, after=extra - axis.after))
    y = _padded(y, borders)
    return y if bias is None else y + bias.reshape([y.shape[1]] + [1] * len(axes))


def _has_kernel(axes: Sequence[_Axis]) -> bool:
    fits = [a.dilation == 1 and 0 <= a.before < a.kernel and 0 <= a.after < a.kernel for a in axes]
    return len(axes) <= 3 and all(fits)


def _pool(function: Callable[..., Any], x: Tensor, axes: Sequence[_Axis], **options: Any) -> Any:
    return function(x, [a.kernel for a in axes], [a.stride for a in axes], _sides(axes), **options)


def _taps(x: Tensor, axes: Sequence[_Axis], padding: float) -> Iterator[Tensor]:
    """For each place in the window, what all windows see there."""
    if math.prod(axis.kernel for axis in axes) > MOST_TAPS:
        raise ValueError(f"such a window may have at most {MOST_TAPS:,} elements")
    x = _padded(x, axes, padding)
    counts = as_shape([(n - a.span) // a.stride + 1 for n, a in zip(x.dims[2:], axes, strict=True)])
    for place in itertools.product(*(range(axis.kernel) for axis in axes)):
        tap = x
        for i, axis in enumerate(axes):
            tap = narrow(tap, 2 + i, place[i] * axis.dilation, counts[i], axis.stride)
        yield tap


def _pooling(pool: Callable[..., Any]) -> Callable[..., Any]:
    def converter(
        x: Tensor,
        *,
        kernel_shape: Ints,
        auto_pad: str,
        strides: Ints = (),
        dilations: Ints = (),
        pads: Ints = (),
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        p: int = 2,
        context: Context,
    ) -> Any:
        given = _axes(x, auto_pad, kernel_shape, strides, dilations, pads)
        is_rounded_up = ceil_mode and auto_pad == "NOTSET"
        axes = [axis.rounded_up() for axis in given] if is_rounded_up else given
        if count_include_pad and is_rounded_up and max(dilations or [1]) > 1:
            raise ValueError("runtimes disagree on count_include_pad with ceil_mode and dilations")
        if count_include_pad and any(_sides(given)):  # but not what rounding up adds
            pairs = zip(axes, given, strict=True)
            x, axes = (
                _padded(x, given),
                [a._replace(before=0, after=a.after - b.after) for a, b in pairs],
            )
        return pool(x, axes, p=p, wants_places=context.wants(1))

    return converter


def _maxima(x: Tensor, axes: Sequence[_Axis], wants_places: bool, **unused: Any) -> Any:
    values = x if x.dtype.kind not in "iu" else x.astype("float32")
    if not _has_kernel(axes):
        return cast(functools.reduce(dpt.maximum, _taps(values, axes, -math.inf)), to=x.dtype)
    function = _by_rank(x, F.max_pool1d, F.max_pool2d, F.max_pool3d)
    if not wants_places:
        return cast(_pool(function, values, axes), to=x.dtype)
    largest, places = _pool(function, values, axes, return_mask=True)
    planes = dpt.arange(product(x.dims[:2])).reshape([*x.dims[:2], *[1] * len(axes)])
    return cast(largest, to=x.dtype), planes * product(x.dims[2:]) + places


def _means(x: Tensor, axes: Sequence[_Axis], **unused: Any) -> Tensor:
    if _has_kernel(axes):
        return _pool(_by_rank(x, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d), x, axes)
    return _sums(x, axes) / _sums(dpt.ones([1, 1, *x.dims[2:]], x.dtype), axes)


def _norms(x: Tensor, axes: Sequence[_Axis], p: int, **unused: Any) -> Tensor:
    return _sums(abs(x) ** p, axes) ** (1 / p)


def _sums(x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    return functools.reduce(dpt.add, _taps(x, axes, 0))


def _image_axes(x: Tensor) -> list[int]:
    if x.ndim < 3:
        raise ValueError("it takes [batch, channels, ...]")
    return list(range(2, x.ndim))


convert_all(
    {
        "MaxPool": _pooling(_maxima),
        "AveragePool": _pooling(_means),
        "LpPool": _pooling(_norms),
        "GlobalMaxPool": lambda x: dpt.amax(x, _image_axes(x), keepdim=True),
        "GlobalAveragePool": lambda x: dpt.mean(x, _image_axes(x), keepdim=True),
        "GlobalLpPool": lambda x, *, p: (abs(x) ** p).sum(_image_axes(x), keepdim=True) ** (1 / p),
    }
)


@converts("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if size < 1:
        raise ValueError(f"its size must be positive, not {size}")
    channels = _Axis(size, 1, 1, (size - 1) // 2, size // 2)
    axes = [channels, *[_Axis(1, 1, 1, 0, 0)] * (x.ndim - 2)]
    squares = _sums((widened(x) ** 2).unsqueeze(1), axes).squeeze(1)
    return cast(x / (bias + alpha / size * squares) ** beta, to=x.dtype)
