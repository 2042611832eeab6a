"""Convolution of volumes, [N, D, H, W, C], by the kernels for images.

The planes that one window spans are stacked as the channels of one image.
"""

from typing import Any

from dpt.ir.dims import Dim, Shape
from dpt.ir.op import DType
from dpt.ops.convolution import CONVOLUTION, TO_IMAGES, bilinear
from dpt.ops.patches import FOLD, UNFOLD
from dpt.ops.shapes import broadcast_to, reshape_exactly, transpose
from dpt.ops.windows import Windows
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor

_PLANE_BY_PLANE = Windows((1, 1), (1, 1), (0, 0, 0, 0))


def as_planes(volumes: Tensor) -> Tensor:
    """As images: [N * D, H, W, C]."""
    samples, depth, *plane = volumes.dims
    return reshape_exactly(volumes, (samples * depth, *plane))


def count_planes(depth: Windows, size: Dim) -> Dim:
    """How many windows fit through so many planes."""
    try:
        return depth.counts((size, 1))[0]
    except ValueError:
        raise ValueError(
            f"a window of depth {depth.span[0]} is deeper than a volume of {size} with padding "
            f"{list(depth.padding[:2])}"
        ) from None


def geometry(windows: Windows) -> dict[str, Any]:
    """A convolution's attributes. Its window is that of its filters."""
    return {key: item for key, item in windows._asdict().items() if key != "window"}


def convolve_volumes(
    volumes: Tensor, filters: Tensor, depth: Windows, plane: Windows, groups: int, dtype: DType
) -> Tensor:
    """The filters are [outputs, depth, height, width, channels / groups]."""
    samples, planes, height, width, channels = volumes.dims
    count, taps = count_planes(depth, planes), depth.window[0]
    is_depthwise = filters.dims[0] == channels == groups
    runs = 1 if is_depthwise else groups
    stacks = reshape_exactly(volumes, (samples, planes, height * width * runs, channels // runs))
    if depth != _PLANE_BY_PLANE:
        stacks = apply(UNFOLD, stacks, **depth._asdict())
    stacks = reshape_exactly(stacks, (samples * count, height, width, taps * channels))
    filters, groups = _stacked(filters, groups, is_depthwise)
    y = bilinear(CONVOLUTION, stacks, filters, dtype, **geometry(plane), groups=groups)
    if is_depthwise:
        y = reshape_exactly(y, (*y.dims[:3], taps, channels)).sum(3)
    return reshape_exactly(y, (samples, count, *y.dims[1:]))


def spread_volumes(
    volumes: Tensor,
    filters: Tensor,
    size: Shape,
    depth: Windows,
    plane: Windows,
    groups: int,
    dtype: DType,
) -> Tensor:
    """The transpose of `convolve_volumes`, which gives volumes of that size."""
    (samples, count, *_), (planes, height, width) = volumes.dims, size
    y, taps, channels = as_planes(volumes), depth.window[0], filters.dims[4] * groups
    is_depthwise = filters.dims[0] == channels == groups
    runs = 1 if is_depthwise else groups
    if is_depthwise:
        copies = broadcast_to(y.unsqueeze(3), (*y.dims[:3], taps, channels))
        y = reshape_exactly(copies, (*y.dims[:3], taps * channels))
    filters, groups = _stacked(filters, groups, is_depthwise)
    stacks = bilinear(TO_IMAGES, y, filters, dtype, size=size[1:], **geometry(plane), groups=groups)
    if depth != _PLANE_BY_PLANE:
        row = height * width * runs
        stacks = reshape_exactly(stacks, (samples, count, row, taps, 1, channels // runs))
        stacks = apply(FOLD, stacks, size=(planes, row), **depth._asdict())
    return reshape_exactly(stacks, (samples, *size, channels))


def _stacked(filters: Tensor, groups: int, is_depthwise: bool) -> tuple[Tensor, int]:
    """The filters and the groups for stacked planes.

    The fast kernel for a group to each channel needs that of the stack too, so there each plane
    gives a result of its own, and those are added up afterwards.
    """
    outputs, taps, height, width, channels = filters.shape
    if is_depthwise:
        by_plane = transpose(filters, (1, 0, 2, 3, 4))
        return reshape_exactly(by_plane, (taps * outputs, height, width, 1)), taps * groups
    by_pixel = transpose(filters, (0, 2, 3, 1, 4))
    return reshape_exactly(by_pixel, (outputs, height, width, taps * channels)), groups
