"""Adds a border to a tensor."""

import operator
from collections.abc import Callable, Mapping, Sequence

from dpt.ir.dims import with_dim
from dpt.nn.stateless import UnaryLayer
from dpt.ops.axes import listed
from dpt.ops.shapes import broadcast_to
from dpt.ops.slicing import concat, narrow
from dpt.tensor.dispatch import as_tensor, constant
from dpt.tensor.tensor import Tensor, TensorLike

_MODES = ("constant", "reflect", "replicate", "circular")
_FORMATS = ("NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")


def pad(
    x: TensorLike,
    pad: Sequence[int],
    mode: str = "constant",
    value: float = 0.0,
    data_format: str = "NCHW",
) -> Tensor:
    """`x` with a border added, or cropped where a width is negative.

    Args:
        x: [batch, channels, ...], or of any shape with two widths for every axis.
        pad: The widths at the left, right, top, bottom, front and back, as far as the format has
            them. In the mode "constant" it may hold two for every axis, from the first axis on.
        mode: "constant", "reflect", "replicate" or "circular".
        value: The constant.
        data_format: "NCL", "NLC", "NCHW", "NHWC", "NCDHW" or "NDHWC".

    Example:
        >>> F.pad(dpt.to_tensor([[[1, 2, 3]]]), [2, 0], "reflect", data_format="NCL").tolist()
        [[[3, 2, 1, 2, 3]]]
    """
    x, sides, data_format = as_tensor(x), [*map(operator.index, listed(pad))], data_format.upper()
    if mode not in _MODES:
        raise ValueError(f"pad: mode must be one of {_MODES}, not {mode!r}.")
    if mode == "constant" and len(sides) == 2 * x.ndim:
        axes = list(range(x.ndim))
    elif data_format in _FORMATS and len(data_format) == x.ndim == len(sides) / 2 + 2:
        axes = [axis for axis, letter in enumerate(data_format) if letter not in "NC"][::-1]
    else:
        raise ValueError(
            f"pad: {sides} does not fit shape {x.shape} in the format {data_format!r}. Give two "
            f"numbers for each axis but N and C, in one of {_FORMATS}."
        )
    return pad_axes(x, {axis: sides[2 * i : 2 * i + 2] for i, axis in enumerate(axes)}, mode, value)


def pad_axes(x: Tensor, sides: Mapping[int, Sequence[int]], mode: str, value: float = 0) -> Tensor:
    """`sides` has, for some axes, how much to add before and after."""
    for axis, (before, after) in sides.items():
        if isinstance(size := x.dims[axis], int):
            is_short = size <= (max(before, after) if mode == "reflect" else 0)
            if size + before + after < 0 or (is_short and mode != "constant"):
                raise ValueError(
                    f"pad: an axis of size {size}, in shape {x.shape}, is too short for "
                    f"{[before, after]} in the mode {mode!r}."
                )
        if before > 0 or after > 0:
            head = _border(x, axis, before, mode, value, is_before=True)
            x = concat([*head, x, *_border(x, axis, after, mode, value, is_before=False)], axis)
        if before < 0 or after < 0:
            x = narrow(x, axis, max(-before, 0), size + before + after)
    return x


def _border(
    x: Tensor, axis: int, width: int, mode: str, value: float, is_before: bool
) -> list[Tensor]:
    size, shape = x.dims[axis], with_dim(x.dims, axis, width)
    if width <= 0:
        return []
    if mode == "constant":
        return [broadcast_to(constant(value, x.dtype), shape)]
    if mode == "replicate":
        return [broadcast_to(narrow(x, axis, 0 if is_before else size - 1, 1), shape)]
    if mode == "reflect":
        return [narrow(x, axis, width if is_before else size - 2, width, -1)]
    laps, rest = divmod(width, size) if isinstance(size, int) else (0, width)
    if is_before:
        return [narrow(x, axis, size - rest, rest), *[x] * laps]
    return [*[x] * laps, narrow(x, axis, 0, rest)]


def zeropad2d(x: TensorLike, padding: int | Sequence[int], data_format: str = "NCHW") -> Tensor:
    """Adds a border of zeros to images, [N, C, H, W]: left, right, top and bottom.

    Example:
        >>> F.zeropad2d(dpt.ones([1, 1, 1, 1]), [1, 2, 0, 0]).tolist()
        [[[[0.0, 1.0, 0.0, 0.0]]]]
    """
    return _pad2d(x, padding, data_format=data_format)


def _padder(axes: int, default_format: str) -> Callable[..., Tensor]:
    def padded(
        x: TensorLike,
        padding: int | Sequence[int],
        mode: str = "constant",
        value: float = 0.0,
        data_format: str = default_format,
    ) -> Tensor:
        x, sides = as_tensor(x), listed(padding)
        if x.ndim != axes + 2 or len(sides) not in (1, 2 * axes):
            raise ValueError(
                f"Padding in {axes}D takes an input of {axes + 2} axes, and 1 or {2 * axes} "
                f"numbers, not a shape of {x.shape} and {padding}."
            )
        return pad(x, sides * (2 * axes // len(sides)), mode, value, data_format)

    return padded


_pad2d = _padder(2, "NCHW")


class Pad1D(UnaryLayer, function=_padder(1, "NCL")):
    """Adds a border to lines, [N, C, L]: left and right. See `Pad2D`.

    Example:
        >>> nn.Pad1D([2, 0], "reflect")(dpt.to_tensor([[[1.0, 2.0, 3.0]]])).tolist()
        [[[3.0, 2.0, 1.0, 2.0, 3.0]]]
    """


class Pad2D(UnaryLayer, function=_pad2d):
    """Adds a border to images, [N, C, H, W].

    Args:
        padding: One number for all sides, or left, right, top and bottom.
        mode: "constant", "reflect", "replicate" or "circular".
        value: What fills the border in the mode "constant".
        data_format: "NCHW" or "NHWC".

    Example:
        >>> nn.Pad2D([1, 1, 0, 2], "replicate")(dpt.ones([8, 3, 4, 4])).shape
        [8, 3, 6, 6]
    """


class Pad3D(UnaryLayer, function=_padder(3, "NCDHW")):
    """Adds a border to volumes: left, right, top, bottom, front and back. See `Pad2D`.

    Example:
        >>> nn.Pad3D(1)(dpt.ones([8, 3, 2, 4, 4])).shape
        [8, 3, 4, 6, 6]
    """


class ZeroPad2D(UnaryLayer, function=zeropad2d):
    """Adds a border of zeros to images, [N, C, H, W]: left, right, top and bottom.

    Example:
        >>> nn.ZeroPad2D(1)(dpt.ones([8, 3, 4, 4])).shape
        [8, 3, 6, 6]
    """
