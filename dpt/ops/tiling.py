"""Repeating a tensor along its axes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, Shape, derive
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed, from_input, with_inputs
from dpt.ir.program import Value
from dpt.ops.axes import as_dims, listed, takes_list
from dpt.ops.casting import settle
from dpt.ops.creation import size_of
from dpt.ops.found_sizes import find_sizes, integers, one_integer
from dpt.ops.shapes import RESHAPE, broadcast_to, reshape_exactly
from dpt.ops.slicing import unbind
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import can_read
from dpt.tensor.tensor import Tensor, TensorLike, method

_NEGATIVE = "tile: a repeat must not be negative, but is {}."


def _padded(items: Sequence[Any], rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(items)) + tuple(items)


def _count(repeats: Any) -> int:
    """How many there are in a list, or in one input."""
    return len(repeats) if isinstance(repeats, list) else repeats.shape[0]


def _tiled(x: Typed, *counts: Typed, repeat_times: Any, shape: Shape) -> Type:
    length = _count(with_inputs(repeat_times, (x, *counts)))
    if len(shape) != max(len(x.shape), length) or any(n.dtype.kind not in "iu" for n in counts):
        raise ValueError(f"these repeats cannot make {list(shape)} of {list(x.shape)}")
    return Type(shape, x.dtype)


def _tile(xp: Any, x: Any, *counts: Any, repeat_times: Any, shape: Shape) -> Any:
    given = with_inputs(repeat_times, (x, *counts))
    repeats = tuple(n.item() if hasattr(n, "item") else n for n in given)
    pairs = zip(_padded(x.shape, len(shape)), _padded(repeats, len(shape)), strict=True)
    if tuple(dim * n for dim, n in pairs) != shape:  # it is `shape` that limits are held against
        raise ValueError(f"tile: repeats {repeats} cannot make {list(shape)} of {list(x.shape)}")
    return xp.tile(x, repeats)


def _sum_of_tiles(g: Tensor, y: Tensor, x: Tensor, *counts: Tensor, **attrs: Any) -> Tensor:
    tiles, one = [], []
    for whole, dim in zip(g.dims, _padded(x.dims, g.ndim), strict=True):
        tiles += [dim] if whole == dim else [whole // derive("max", dim, 1), dim]
        one += [dim] if whole == dim else [1, dim]
    return reshape_exactly(reshape_exactly(g, tuple(tiles))._sum_to(tuple(one)), x.dims)


def _cuts(y: Typed, x: Typed, *counts: Typed, repeat_times: Any, shape: Shape) -> Iterator[Cut]:
    """Along the axes that are known not to be repeated."""
    given, added = with_inputs(repeat_times, (x, *counts)), len(shape) - len(x.shape)
    repeats = _padded(given if isinstance(given, list) else [None] * _count(given), len(shape))
    for axis in range(added, len(shape)):
        if isinstance(repeats[axis], int) and repeats[axis] == 1:
            yield Cut((axis - added, *[None] * len(counts)), axis)


def _onnx_tile(
    graph: Any, y: Typed, x: Typed, *counts: Typed, repeat_times: Any, shape: Shape
) -> Any:
    given = with_inputs(repeat_times, (x, *counts))
    vectors = [
        graph.reshape(graph.cast(n, "int64"), (-1,)) if isinstance(n, Value) else graph.sizes([n])
        for n in (given if isinstance(given, list) else [given])
    ]
    ones = graph.sizes([1] * (len(shape) - _count(given)))
    padded = graph.reshape(x, _padded(x.shape, len(shape)))
    return graph("Tile", padded, graph("Concat", ones, *vectors, axis=0))


_TWO = Draw((1,), 2, 3, int)
TILE = Op(
    "tile",
    _tiled,
    _tile,
    [_sum_of_tiles],
    _cuts,
    waits=True,
    onnx=_onnx_tile,
    samples=[
        Sample(Draw((5, 3)), _TWO, repeat_times=from_input(1), shape=(5, 6)),
        Sample(Draw((5, 2)), _TWO, repeat_times=(3, 1, from_input(1)), shape=(3, 5, 4)),
    ],
    tensor_attrs=["repeat_times"],
)


@method()
@takes_list("repeat_times")
def tile(x: TensorLike, repeat_times: Any) -> Tensor:
    """The whole of `x`, repeated along each axis as often as `repeat_times` says, as in NumPy.

    The repeats may be a tensor, or a list that mixes numbers and tensors.

    Example:
        >>> dpt.tile(dpt.to_tensor([1, 2]), [2]).tolist()
        [1, 2, 1, 2]
    """
    x, (repeats, counts, attribute) = as_tensor(x), _read(repeat_times)
    if can_read() or not any(isinstance(n, Tensor) for n in repeats):
        return _tile_by_views(x, [_plain(n) for n in repeats])
    pairs = _paired(repeats, x)
    sizes = [n * size_of(dim) for n, dim in pairs if isinstance(n, Tensor)]
    found = iter(find_sizes(sizes, [(settle(n) < 0, n, _NEGATIVE) for n in counts], x.dtype))
    shape = tuple(next(found) if isinstance(n, Tensor) else n * dim for n, dim in pairs)
    return apply(TILE, x, *counts, repeat_times=attribute, shape=shape)


def _read(repeat_times: Any) -> tuple[list[Any], list[Tensor], Any]:
    """Each repeat as one number, the tensors that the user gave, and the op's attribute."""
    if isinstance(repeat_times, Tensor) and repeat_times.ndim:
        if repeat_times.ndim > 1 or not isinstance(repeat_times.dims[0], int):
            raise ValueError(
                "tile: a tensor of repeats must have one axis, of a known length, but has shape "
                f"{repeat_times.shape}."
            )
        return unbind(integers(repeat_times, "tile: repeat_times")), [repeat_times], from_input(1)
    given = [n if isinstance(n, Tensor) else _plain(n) for n in listed(repeat_times)]
    positions = itertools.count(1)
    return (
        [one_integer(n, "tile: a repeat") if isinstance(n, Tensor) else n for n in given],
        [n for n in given if isinstance(n, Tensor)],
        tuple(from_input(next(positions)) if isinstance(n, Tensor) else n for n in given),
    )


def _paired(repeats: Sequence[Any], x: Tensor) -> list[tuple[Any, Dim]]:
    """The repeat and the size for each axis of the result."""
    rank = max(x.ndim, len(repeats))
    return list(zip(_padded(repeats, rank), _padded(x.dims, rank), strict=True))


def _plain(repeat: Any) -> Dim:
    (count,) = as_dims([repeat.item() if isinstance(repeat, np.ndarray) else repeat])
    if isinstance(count, int) and count < 0:
        raise ValueError(_NEGATIVE.format(count))
    return count


def _tile_by_views(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    """One copy, of a broadcast. It has static sizes, and shards as its parts do."""
    pairs = _paired(repeats, x)
    spaced = tuple(size for n, dim in pairs for size in ([dim] if n == 1 else [1, dim]))
    stretched = tuple(size for n, dim in pairs for size in ([dim] if n == 1 else [n, dim]))
    tiles = broadcast_to(reshape_exactly(x, spaced), stretched)
    return apply(RESHAPE, tiles, shape=tuple(n * dim for n, dim in pairs))
