"""Operators that read shapes, make tensors of a shape, or rearrange elements."""

import itertools
import math
from typing import Any

import numpy as np

import dpt
from dpt import Tensor
from dpt.ir.dims import Dim, Symbol, broadcast_shapes, may_equal, product, with_dim
from dpt.ir.kinds import is_float
from dpt.ir.op import DType
from dpt.nn.padding import pad_axes
from dpt.onnx.importing.converters.table import Context, Known, Raw, converts, option
from dpt.onnx.importing.formulas import choose, least, less, most
from dpt.onnx.importing.limits import MOST_STEPS
from dpt.onnx.importing.values import Value, as_known, fixed, one, sizes
from dpt.ops.axes import as_dims, as_shape, one_axis, some_axes
from dpt.ops.shapes import reshape_exactly
from dpt.ops.slicing import narrow

_ENDLESS = 2**31 - 1
"""Exporters write this or more for the open end of a slice."""


def _dims(x: Value) -> tuple[Dim, ...]:
    return x.dims if isinstance(x, Tensor) else x.shape


@converts("Identity", folds=False)
def identity(x: Raw) -> Value:
    return x


@converts("Shape", folds=False)
def shape_of(x: Raw, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(_dims(x)[start:end])


@converts("Size", folds=False)
def size_of(x: Raw) -> Value:
    return sizes(product(_dims(x)))


@converts("ConstantOfShape")
def constant_of_shape(shape: Known, *, value: np.ndarray | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return dpt.full(shape, fill, fill.dtype)


@converts("Range")
def arange(start: Raw, limit: Known, delta: Known, *, stash_type: int = 1) -> Tensor:
    first, last, step = one(as_known(start)), one(limit), fixed(one(delta), "delta")
    if is_float(start.dtype):
        count = max(math.ceil((last - first) / step), 0)
    else:
        count = _count(first, last, step)
    places = dpt.arange(count, dtype="float64" if is_float(start.dtype) else "int64")
    return (places * step + first).astype(start.dtype)


def _count(start: Dim, stop: Dim, step: int) -> Dim:
    distance = stop - start if step > 0 else start - stop
    return most((distance + (abs(step) - 1)) // abs(step), 0)


@converts("EyeLike")
def eye_like(x: Raw, *, k: int, dtype: DType | None = None) -> Tensor:
    rows, columns = map(dpt.arange, _dims(x))
    return (rows.unsqueeze(1) + k == columns).astype(dtype or x.dtype)


@converts("RandomNormal", folds=False)
def normal(*, shape: Any, mean: float, scale: float, dtype: DType) -> Tensor:
    return dpt.randn(shape, dtype) * scale + mean


@converts("RandomNormalLike", folds=False)
def normal_like(x: Raw, *, mean: float, scale: float, dtype: DType | None = None) -> Tensor:
    return normal(shape=_dims(x), mean=mean, scale=scale, dtype=dtype or x.dtype)


@converts("Reshape")
def reshape(x: Tensor, shape: Known, *, allowzero: int = 0) -> Tensor:
    dims = [x.dims[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)]
    if -1 in dims and 0 in dims:
        raise ValueError(f"in the shape {dims}, -1 could be any size")
    return x.reshape(dims) if -1 in dims else reshape_exactly(x, as_shape(dims))


@converts("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.ndim else one_axis(axis, x.ndim)
    return reshape_exactly(x, (product(x.dims[:axis]), product(x.dims[axis:])))


@converts("Squeeze")
def squeeze(x: Tensor, axes: Known = None) -> Tensor:
    if axes is None:
        return x.squeeze() if fixed(x.dims, "with no axes given, the shape") else x
    dropped = some_axes(axes, x.ndim) if axes != [] else ()
    if not all(may_equal(x.dims[axis], 1) for axis in dropped):
        raise ValueError(f"the axes {axes} must have size 1")
    return reshape_exactly(x, tuple(n for axis, n in enumerate(x.dims) if axis not in dropped))


@converts("Unsqueeze")
def unsqueeze(x: Tensor, axes: Known) -> Tensor:
    return x.unsqueeze(some_axes(axes, x.ndim + np.size(axes))) if axes != [] else x


@converts("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.transpose(range(x.ndim)[::-1] if perm is None else perm)


@converts("Expand")
def expand(x: Tensor, shape: Known) -> Tensor:
    dims = broadcast_shapes(as_shape(shape), x.dims)
    return x if dims == x.dims else dpt.broadcast_to(x, dims)


@converts("Tile")
def tile(x: Tensor, repeats: Known) -> Tensor:
    pairs = list(zip(as_shape(repeats), x.dims, strict=True))
    spread = reshape_exactly(x, tuple(n for _, size in pairs for n in (1, size)))
    repeated = dpt.broadcast_to(spread, [n for pair in pairs for n in pair])
    return reshape_exactly(repeated, tuple(count * size for count, size in pairs))


@converts("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return dpt.concat(parts, axis)


@converts("Split")
def split(
    x: Tensor, split: Known = None, *, axis: int, num_outputs: int = 0, context: Context
) -> tuple[Tensor, ...]:
    count, size = len(context.outputs), x.dims[one_axis(axis, x.ndim)]
    if (len(split) if split else num_outputs or count) != count:
        raise ValueError(f"its parts do not match its {count} outputs")
    if not split:
        each = (size + (count - 1)) // count
        split = [each] * (count - 1) + [size - each * (count - 1)]
    return tuple(parts_of(x, split, axis))


def parts_of(x: Tensor, lengths: Any, axis: int) -> list[Tensor]:
    if any(isinstance(n, int) and n < 0 for n in lengths):
        raise ValueError("a part cannot have a negative size")
    return dpt.split(x, lengths, axis)


def window(x: Tensor, axis: int, start: Dim, stop: Dim, step: int = 1) -> Tensor:
    """`x[start:stop:step]` on one axis, where the ends may be symbols too."""
    size = x.dims[axis]

    def clamped(index: Dim, lowest: int, highest: Dim) -> Dim:
        if isinstance(size, Symbol) and isinstance(index, int) and abs(index) >= _ENDLESS:
            return highest if index > 0 else lowest
        if index == 0 and step > 0:
            return 0
        return choose(less(index, 0), most(index + size, lowest), least(index, highest))

    highest = size if step > 0 else size - 1
    first, last = clamped(start, 0, highest), clamped(stop, 0 if step > 0 else -1, highest)
    count = 0 if size == 0 else size if (first, last, step) == (0, size, 1) else None
    count = _count(first, last, step) if count is None else count
    return x if (count, step) == (size, 1) else narrow(x, axis, first, count, step)


@converts("Slice")
def slice_(
    x: Tensor, starts: Known, ends: Known, axes: Known = None, steps: Known = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), fixed(steps or [1] * len(starts), "a step")
    if 0 in steps:
        raise ValueError("a step must not be 0")
    for axis, start, end, step in zip(axes, *map(as_dims, (starts, ends)), steps, strict=True):
        x = window(x, one_axis(axis, x.ndim), start, end, max(min(step, _ENDLESS), -_ENDLESS))
    return x


@converts("Pad")
def pad(x: Tensor, pads: Known, value: Any = None, axes: Known = None, *, mode: str) -> Tensor:
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    pads = as_dims(pads)
    mode, axes = option("mode", mode, modes), range(x.ndim) if axes is None else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        axis = one_axis(axis, x.ndim)
        cuts, widths = [most(0 - before, 0), most(0 - after, 0)], [most(before, 0), most(after, 0)]
        if mode != "constant":  # whose border is made of what the cuts leave
            if max(sides := fixed(widths, "the widths")) > MOST_STEPS:
                raise ValueError(f"in this mode a border may be {MOST_STEPS:,} wide")
            x = pad_axes(_cropped(x, axis, *cuts), {axis: sides}, mode)
            continue
        if widths != [0, 0]:
            fill = 0 if value is None else value
            head, tail = (dpt.full(with_dim(x.dims, axis, n), fill, x.dtype) for n in widths)
            x = dpt.concat([head, x, tail], axis)
        x = _cropped(x, axis, *cuts)
    return x


def _cropped(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    if isinstance(size := x.dims[axis] - before - after, int) and size < 0:
        raise ValueError(f"it crops more than axis {axis} has")
    return x if size == x.dims[axis] else narrow(x, axis, before, size)


@converts("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    rows, columns = map(dpt.arange, x.dims[-2:])
    above = columns - rows.unsqueeze(1) - (0 if k is None else k.reshape([]))
    return dpt.where(above >= 0 if upper else above <= 0, x, dpt.zeros([], x.dtype))


_BLOCK_ORDERS = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), order = x.dims, option("mode", mode, _BLOCK_ORDERS)
    blocks = (batch, channels // blocksize**2, height, blocksize, width, blocksize)
    stored = as_shape([blocks[order.index(axis)] for axis in range(6)])
    moved = reshape_exactly(x, stored).transpose(order)
    return reshape_exactly(moved, (*blocks[:2], height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, *image), order = x.dims, option("mode", mode, _BLOCK_ORDERS)
    height, width = (size // blocksize for size in image)
    blocks = itertools.chain((batch, channels), (height, blocksize), (width, blocksize))
    moved = reshape_exactly(x, as_shape(blocks)).transpose([order.index(a) for a in range(6)])
    return reshape_exactly(moved, (batch, channels * blocksize**2, height, width))
