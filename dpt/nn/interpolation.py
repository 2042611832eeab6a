"""Resizing of lines, images and volumes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from dpt.ir.dims import Dim, Shape
from dpt.ir.kinds import is_float
from dpt.nn.stateless import FunctionLayer
from dpt.nn.taps import area_taps, interpolation_taps, resample, taps_of
from dpt.ops.axes import as_dims, listed
from dpt.ops.casting import as_float, clone, convert, widened
from dpt.ops.indexing import index_select
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike

Size: TypeAlias = int | Sequence[Dim] | None
Scale: TypeAlias = float | Sequence[float] | None

_MODES = {  # how each weighs its pixels, and how many axes it may resize
    "nearest": ("nearest", (1, 2, 3)),
    "linear": ("linear", (1,)),
    "bilinear": ("linear", (2,)),
    "trilinear": ("linear", (3,)),
    "bicubic": ("cubic", (2,)),
    "area": ("area", (1, 2, 3)),
}
_FORMATS = ("NCW", "NCL", "NCHW", "NCDHW", "NWC", "NLC", "NHWC", "NDHWC")
_FINEST_SCALE = 10**6


def interpolate(
    x: TensorLike,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str = "NCHW",
) -> Tensor:
    """Resizes lines, images or volumes.

    Args:
        x: [N, C, W], [N, C, H, W] or [N, C, D, H, W], or with the channels last. Integers, such
            as labels, keep their type in the mode "nearest".
        size: The new size of each axis but N and C. For another image's, pass `dpt.shape(y)[2:]`.
        scale_factor: In place of `size`, a factor for all those axes or for each. The new sizes
            are rounded down.
        mode: "nearest" or "area", which takes means; for lines "linear"; for images "bilinear" or
            "bicubic"; for volumes "trilinear".
        align_corners: Whether the centres of the corner pixels stay in place, and not the image's
            edges. It is for the linear and cubic modes.
        align_mode: For the linear modes without `align_corners`. With 0, result i lies at
            `(i + 0.5) / scale - 0.5`; with 1, at `i / scale`.
        data_format: Where the channels are, as in "NCHW" or "NHWC".

    Example:
        >>> x = dpt.to_tensor([[[[0.0, 4.0]]]])
        >>> F.interpolate(x, size=[1, 4], mode="bilinear").tolist()
        [[[[0.0, 1.0, 3.0, 4.0]]]]
        >>> F.interpolate(dpt.rand([8, 3, 5, 7]), scale_factor=2).shape
        [8, 3, 10, 14]
    """
    x, mode = as_tensor(x), mode.lower()
    kind = _kind_of(x, mode, align_corners, align_mode)
    if data_format.upper() not in _FORMATS:
        raise ValueError(
            f"interpolate: data_format must be one of {_FORMATS}, not {data_format!r}."
        )
    first = 1 if data_format.upper().endswith("C") else 2
    sizes = x.dims[first : first + x.ndim - 2]
    counts, scales = _new_sizes(x, sizes, size, scale_factor)
    if kind == "area":
        return area_means(x, first, counts)

    keeps_integers = kind == "nearest" and not is_float(x.dtype)
    x = x if keeps_integers else as_float(x)
    y = x if keeps_integers else widened(x)
    for axis in _in_order(sizes, counts, scales):
        options = scales[axis], bool(align_corners), align_mode
        taps = taps_of(interpolation_taps, kind, axis, sizes, counts, *options)
        if keeps_integers:
            y = index_select(y, taps[0].flatten(), first + axis)
        else:
            y = resample(y, first + axis, taps)
    return clone(x) if y is x else convert(y, x.dtype)


def upsample(
    x: TensorLike,
    size: Size = None,
    scale_factor: Scale = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str = "NCHW",
) -> Tensor:
    """Resizes lines, images or volumes. It is another name for `interpolate`."""
    return interpolate(x, size, scale_factor, mode, align_corners, align_mode, data_format)


def area_means(x: Tensor, first: int, counts: Shape) -> Tensor:
    """Adaptive average pooling of the axes from `first` on."""
    x, sizes = as_float(x), x.dims[first : first + len(counts)]
    y = widened(x)
    for axis in _in_order(sizes, counts, [None] * len(counts)):
        y = resample(y, first + axis, taps_of(area_taps, sizes[axis], counts[axis]))
    return clone(x) if y is x else convert(y, x.dtype)


def _kind_of(x: Tensor, mode: str, align_corners: bool, align_mode: int) -> str:
    if mode not in _MODES:
        raise ValueError(f"interpolate: mode must be one of {tuple(_MODES)}, not {mode!r}.")
    kind, axes = _MODES[mode]
    if x.ndim - 2 not in axes:
        raise ValueError(
            f"interpolate: the mode {mode!r} takes {' or '.join(str(n + 2) for n in axes)} axes, "
            f"N and C among them, but the input's shape is {x.shape}."
        )
    if align_corners and kind in ("nearest", "area"):
        raise ValueError(f"interpolate: the mode {mode!r} cannot align corners.")
    if align_mode not in (0, 1):
        raise ValueError(f"interpolate: align_mode must be 0 or 1, not {align_mode!r}.")
    return kind


def _new_sizes(x: Tensor, sizes: Shape, size: Size, scale: Scale) -> tuple[Shape, list[Any]]:
    """The sizes of the result, and for each the scale that it came from, or None."""
    if (size is None) == (scale is None):
        raise ValueError("interpolate takes either a size or a scale_factor.")
    name, given = ("size", size) if scale is None else ("scale_factor", scale)
    numbers = listed(given) * (len(sizes) if len(listed(given)) == 1 else 1)
    if len(numbers) != len(sizes):
        raise ValueError(
            f"interpolate: an input of shape {x.shape} has {len(sizes)} axes to resize, but {name} "
            f"is {given}."
        )
    scales = [None if scale is None else float(n) for n in numbers]
    if not all(n is None or 0 < n < math.inf for n in scales):
        raise ValueError(f"interpolate: scale_factor must be positive, not {scale}.")
    counts = as_dims(numbers if scale is None else map(_scaled, sizes, scales))
    if any(isinstance(n, int) and n < 1 for n in (*sizes, *counts)):
        hint = " In a static program, take sizes from dpt.shape(x)." if -1 in counts else ""
        raise ValueError(
            f"interpolate: an input of shape {x.shape} cannot be resized to {list(counts)}, since "
            f"both must have pixels.{hint}"
        )
    return counts, scales


def _scaled(size: Dim, scale: Any) -> Dim:
    """By the fraction that was meant, so that 0.7 of 90 is 63."""
    fraction = Fraction(scale).limit_denominator(_FINEST_SCALE)
    return size * fraction.numerator // fraction.denominator


def _in_order(sizes: Shape, counts: Shape, scales: Sequence[float | None]) -> list[int]:
    """The axes that change. The last is the slowest to walk, so it gets the smallest image."""
    axes = [a for a, scale in enumerate(scales) if sizes[a] != counts[a] or scale not in (None, 1)]
    size, count = sizes[-1], counts[-1]
    return axes if isinstance(size, int) and isinstance(count, int) and count < size else axes[::-1]


def _nearest(
    x: TensorLike, size: Size = None, scale_factor: Scale = None, data_format: str = "NCHW"
) -> Tensor:
    return interpolate(x, size, scale_factor, "nearest", data_format=data_format)


def _bilinear(
    x: TensorLike, size: Size = None, scale_factor: Scale = None, data_format: str = "NCHW"
) -> Tensor:
    return interpolate(x, size, scale_factor, "bilinear", True, data_format=data_format)


class Upsample(FunctionLayer, function=interpolate):
    """Resizes lines, images or volumes. It takes the arguments of `functional.interpolate`.

    Example:
        >>> nn.Upsample(scale_factor=2, mode="bilinear")(dpt.rand([8, 3, 5, 7])).shape
        [8, 3, 10, 14]
    """


class UpsamplingNearest2D(FunctionLayer, function=_nearest):
    """Resizes images of shape [N, C, H, W] by repeating pixels. See `functional.interpolate`.

    Example:
        >>> nn.UpsamplingNearest2D(size=[1, 4])(dpt.to_tensor([[[[0.0, 3.0]]]])).tolist()
        [[[[0.0, 0.0, 3.0, 3.0]]]]
    """


class UpsamplingBilinear2D(FunctionLayer, function=_bilinear):
    """Resizes images of shape [N, C, H, W] with aligned corners. See `functional.interpolate`.

    Example:
        >>> nn.UpsamplingBilinear2D(size=[1, 3])(dpt.to_tensor([[[[0.0, 3.0]]]])).tolist()
        [[[[0.0, 1.5, 3.0]]]]
    """
