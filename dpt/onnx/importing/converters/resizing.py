"""Operators that sample images at other places."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import dpt
from dpt import Tensor
from dpt.ir.dims import Dim
from dpt.nn import functional as F
from dpt.nn.taps import Taps, resample, taps_of
from dpt.onnx.importing.converters.elementwise import round_to_even
from dpt.onnx.importing.converters.table import Context, Known, Raw, converts, option
from dpt.onnx.importing.formulas import most
from dpt.onnx.importing.values import as_known, fixed
from dpt.ops.axes import as_shape, one_axis
from dpt.ops.casting import convert, widened

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": dpt.floor,
    "ceil": dpt.ceil,
}
_REACHES = {"nearest": 0, "linear": 1, "cubic": 2}
_TRANSFORMATIONS = dict.fromkeys(
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)


class _Method(NamedTuple):
    mode: str
    transformation: str
    rounding: str
    cubic: float
    excludes_outside: bool
    antialias: bool


@converts("Resize")
def resize(
    x: Tensor,
    roi: Raw = None,
    scales: Known = None,
    sizes: Known = None,
    *,
    mode: str,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    context: Context,
) -> Tensor:
    """The defaults are the meaning of opset 10, in which the scales come second."""
    if context.opset <= 10:
        scales = as_known(roi)
        if mode == "nearest" and min(scales) < 1:
            raise ValueError("opset 10 does not say which pixel is nearest in a smaller image")
    option("mode", mode, _REACHES)
    option("nearest_mode", nearest_mode, _ROUNDINGS)
    option("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS)
    choices = coordinate_transformation_mode, nearest_mode, cubic_coeff_a
    method = _Method(mode, *choices, bool(exclude_outside), bool(antialias))
    chosen = [one_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    plan = _plan([x.dims[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else widened(x)
    for axis, (count, scale) in zip(chosen, plan, strict=True):
        size = x.dims[axis]
        # The batch and the channels keep their sizes, though a formula may not show it.
        if scale in (None, 1) and count == size:
            continue
        if 0 in (size, count):
            raise ValueError("an image and its result must have pixels")
        is_whole = _is_whole(size, scale or 1)
        if method.transformation == "align_corners" and not is_whole:
            raise ValueError(
                "runtimes disagree on align_corners with a scale that leaves a fraction"
            )
        pixels, weights = taps_of(_taps, method, size, count, scale)
        if mode == "nearest":
            y = dpt.index_select(y, pixels.flatten(), axis)
        else:
            y = resample(y, axis, (pixels, weights))
    return convert(y, x.dtype)


@converts("Upsample")
def upsample(x: Tensor, scales: Known, *, mode: str, context: Context) -> Tensor:
    return resize(x, np.array(scales), mode=mode, context=context._replace(opset=10))


def _plan(old: list[Dim], scales: Any, sizes: Any, policy: str) -> list[tuple[Dim, float | None]]:
    """For each axis its new size, and the scale unless that is the ratio of the sizes."""
    if bool(scales) == bool(sizes):
        raise ValueError("it takes either scales or sizes")
    if scales:
        return [(_scaled(n, scale), scale) for n, scale in zip(old, scales, strict=True)]
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    if not (pick := option("keep_aspect_ratio_policy", policy, policies)):
        return [(count, None) for count in as_shape(sizes)]
    lengths = fixed(old, "an image's size")
    scale = pick(new / size for new, size in zip(fixed(sizes, "the sizes"), lengths, strict=True))
    return [(as_shape(int(scale * size + 0.5))[0], scale) for size in lengths]


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < 2**31:
        raise ValueError(f"a scale cannot be {scale}")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    fraction = Fraction(scale).limit_denominator(10_000)
    return size * fraction.numerator // fraction.denominator


def _is_whole(size: Dim, scale: float) -> bool:
    """Whether the scale gives a whole size, or is sure to if the size is free."""
    scaled = scale * (size if isinstance(size, int) else 1)
    return math.isclose(scaled, round(scaled), rel_tol=1e-6)


def _taps(method: _Method, size: Dim, count: Dim, scale: float | None) -> Taps:
    places = _places(method.transformation, size, count, scale)
    if method.mode == "nearest":
        nearest = _ROUNDINGS[method.rounding](places).astype("int64")
        return nearest.clip(0).minimum(size - 1), dpt.ones_like(places)
    shrinking = 1.0
    if method.antialias:
        shrinking = min(scale or fixed(count, "a size") / fixed(size, "an image's size"), 1)
    reach = math.ceil(_REACHES[method.mode] / shrinking)
    pixels = places.floor().astype("int64") + dpt.arange(1 - reach, reach + 1)
    distances, a = abs(pixels - places) * shrinking, method.cubic
    if method.mode == "linear":
        weights = (1 - distances).clip(0)
    else:
        near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
        far = dpt.where(distances < 2, a * (distances - 1) * (distances - 2) ** 2, 0)
        weights = dpt.where(distances <= 1, near, far)
    if method.excludes_outside:
        weights = dpt.where((pixels >= 0) & (pixels < size), weights, 0)
    return pixels.clip(0).minimum(size - 1), weights / weights.sum(1, keepdim=True)


def _places(transformation: str, size: Dim, count: Dim, scale: float | None) -> Tensor:
    """Where each result lies in the input, as a column. Products come first, to keep ties exact."""
    results = dpt.arange(count, dtype="float64").unsqueeze(1)
    old, new = dpt.cast(size, "float64"), dpt.cast(count, "float64")
    if transformation == "align_corners":
        return results * (old - 1) / dpt.maximum(new - 1, 1)
    half = 0 if transformation == "asymmetric" else 0.5
    places = ((results + half) / scale if scale else (results + half) * old / new) - half
    if transformation == "half_pixel_symmetric" and scale:
        return places + (old - new / scale) / 2
    return dpt.where(new > 1, places, 0) if transformation == "pytorch_half_pixel" else places


@converts("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    modes = {"linear": "bilinear", "bilinear": "bilinear", "nearest": "nearest"}
    if mode == "nearest":
        axes = zip(grid.unbind(-1), x.dims[:1:-1], strict=True)
        grid = dpt.stack([_snapped(places, size, align_corners) for places, size in axes], -1)
    return F.grid_sample(x, grid, option("mode", mode, modes), padding_mode, bool(align_corners))


def _snapped(places: Tensor, size: Dim, align_corners: int) -> Tensor:
    """Moved to the nearest pixel's centre, since ONNX breaks a tie toward the even pixel."""
    start, length = (0, most(size - 1, 1)) if align_corners else (0.5, size)
    return (round_to_even((places + 1) * length / 2 - start) + start) * 2 / length - 1
