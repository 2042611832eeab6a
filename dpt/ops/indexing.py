"""`x[index]` and `x[index] = value`, with NumPy's meaning."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dpt.ir.dims import Dim, Shape, broadcast_shapes, product, same_shape, with_dim
from dpt.ir.op import Cut, Draw, DType, Op, Sample, Type, Typed
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ir.varying import VaryingInt, as_index, is_int, shown_sizes
from dpt.ops.assignment import assign, set_value
from dpt.ops.axes import one_axis
from dpt.ops.casting import clone, coerce, convert
from dpt.ops.checks import forbid
from dpt.ops.creation import positions, size_of
from dpt.ops.deferred_writes import (
    DeferredWrites,
    can_read_slab,
    deferred_writes_of,
    own_copy,
    writes_for,
)
from dpt.ops.logic import where
from dpt.ops.shapes import BROADCAST_TO, flatten, reshape_exactly, transpose, unsqueeze
from dpt.ops.slabs import Slab, covering_shape, slab_of
from dpt.ops.slicing import UNSLICE, check_position, narrow, select, slice_axis, unbind
from dpt.ops.summation import scatter_sum
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import can_read, mode
from dpt.tensor.tensor import Tensor, TensorLike, method
from dpt.tensor.views import view, writes

_ONE_AXIS = {int, VaryingInt, slice}
_SEQUENCES = (list, tuple, range)


def _row_cuts(table: Typed, index: Typed) -> Iterator[tuple[int | None, int | None, int]]:
    """The corresponding axes of a table, of an index into its rows, and of the rows picked."""
    for axis in range(len(index.shape)):
        yield None, axis, axis
    for axis in range(1, len(table.shape)):
        yield axis, None, axis - 1 + len(index.shape)


def _taken(table: Typed, index: Typed) -> Type:
    if not table.shape or index.dtype.kind not in "iu":
        raise ValueError(f"{describe(index)} cannot pick rows of {describe(table)}")
    return Type(index.shape + table.shape[1:], table.dtype)


def _scattered(picked: Typed, index: Typed, rows: Dim) -> Type:
    axes = len(index.shape)
    if index.dtype.kind not in "iu" or not same_shape(picked.shape[:axes], index.shape):
        raise ValueError(f"{describe(index)} cannot place the rows of {describe(picked)}")
    return Type((rows, *picked.shape[axes:]), picked.dtype)


def _last_writer(xp: Any, targets: Any, length: int) -> Any:
    writers = xp.zeros(length, "uint64")  # CuPy has no such maximum for int64
    xp.maximum.at(writers, targets, xp.arange(1, len(targets) + 1, dtype="uint64"))
    return writers.astype("int64") - 1


def onnx_scatter_add(graph: Any, table: Typed, picked: Any, index: Any, count: Dim) -> Any:
    """Adds `count` rows into a table of zeros."""
    row = table.shape[1:]
    column = graph.reshape(graph.cast(index, "int64"), (count,) + (1,) * len(row))
    targets = graph("Expand", column, graph.sizes((count, *row)))
    return onnx_add_along(graph, table, graph.reshape(picked, (count, *row)), targets, 0, count)


def onnx_add_along(graph: Any, y: Typed, picked: Any, index: Any, axis: int, count: Dim) -> Any:
    """Adds `count` elements along `axis` into zeros."""

    def form(terms: Any, dtype: DType) -> Any:
        zeros = graph.full(y.shape, 0, dtype)
        return graph("ScatterElements", zeros, index, terms, axis=axis, reduction="add")

    return graph.summed(picked, y.dtype, count, form)


def _onnx_last_writer(graph: Any, y: Typed, targets: Typed, length: Dim) -> Any:
    """Unique finds each target's first writer, so the writers go in backward."""
    places, firsts = graph.several("Unique", 2, graph.flip(targets, 0))
    nobody, last = graph.full((length,), -1, y.dtype), graph.size(targets.shape[0] - 1)
    return graph("ScatterElements", nobody, places, graph("Sub", last, firsts))


_ROW = Draw((5, 2), 0, 4, int)
TAKE = Op(
    "take",
    _taken,
    lambda xp, table, index: table.take(index, 0),
    [lambda g, y, table, index: apply(SCATTER_ADD, g, index, rows=table.dims[0])],
    lambda y, table, index: [Cut((t, i), picked) for t, i, picked in _row_cuts(table, index)],
    onnx=lambda graph, y, table, index: graph("Gather", table, graph.cast(index, "int64")),
    samples=[Sample(Draw((4, 3)), _ROW)],
)
SCATTER_ADD: Op = Op(
    "scatter_add",
    _scattered,
    lambda xp, picked, index, rows: scatter_sum(xp, picked, index, rows, index.size),
    [lambda g, table, picked, index, rows: apply(TAKE, g, index)],
    lambda table, picked, index, rows: [
        Cut((p, i), PARTIAL if t is None else t) for t, i, p in _row_cuts(table, index)
    ],
    onnx=lambda graph, y, picked, index, rows: onnx_scatter_add(
        graph, y, picked, index, product(index.shape)
    ),
    samples=[Sample(Draw((5, 2, 3)), _ROW, rows=4)],
)
LAST_WRITER = Op(
    "last_writer",
    lambda targets, length: Type((length,), dtypes.int64),
    _last_writer,
    onnx=_onnx_last_writer,
    samples=[Sample(Draw((5,), 0, 6, int), length=6)],
)


def _is_basic(index: Any) -> bool:
    """Whether it has no list, array or mask. An integer of shape [] is basic, as in Paddle."""
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, _SEQUENCES) or getattr(entry, "ndim", None):
            return False
    return True


@method()
@view(when=_is_basic)
def __getitem__(x: Tensor, index: Any) -> Tensor:
    if x._lengths is not None and isinstance(index, int):
        raise TypeError(
            "This is a ragged batch, which has no single samples to index. If the list holds "
            "separate inputs, pass a tuple."
        )
    deferred = deferred_writes_of(x)
    # Taken first, the thinnest slab spares the work of the other axes, also in the gradient.
    if (deferred or _cuts_twice(index)) and (slab := _slab_of(x, index, deferred)):
        if deferred and can_read_slab(deferred, x, slab):
            return _get(deferred.read(x, slab.span), slab.within, x)
        return _get(narrow(x, slab.axis, slab.span.start, slab.span.length), slab.within, x)
    return _get(x, index, x)


def _cuts_twice(index: Any) -> bool:
    if not isinstance(index, tuple):
        return False
    kept = [x for x in index if x is None or x is ... or (type(x) is slice and _is_full(x))]
    return len(index) - len(kept) > 1 or not _is_basic(index)


def _is_full(window: slice) -> bool:
    return window.start is window.stop is window.step is None


def _slab_of(x: Tensor, index: Any, deferred: DeferredWrites | None) -> Slab | None:
    if x._lengths is not None or x.size == 0:
        return None
    return slab_of(x.dims, index, deferred.axis if deferred else None)


def _get(x: Tensor, index: Any, whole: Tensor) -> Tensor:
    """`x` may be a slab of `whole`, which is the tensor that errors describe."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_masked = isinstance(first, Tensor) and first.ndim and _is_mask(first)
    if is_masked and not can_read() and _is_basic(tuple(rest)):  # the rows stay on their workers
        _check_mask(first, x, 0)
        kept = x._selected(first)
        return _get(kept, (slice(None), *rest), kept) if rest else kept
    entries = _entries(x, index)
    for axis, entry in enumerate(entry for entry in entries if entry is not None):
        if is_int(entry):
            check_position(whole, axis, entry)
    picks_rows = any(isinstance(entry, Tensor) for entry in entries)
    result, axis = x, 0
    indices: dict[int, Tensor] = {}
    for entry in entries:
        if entry is None:
            result = unsqueeze(result, axis)
        elif isinstance(entry, slice):
            if not _is_full(entry):
                result = slice_axis(result, axis, entry)
        elif picks_rows:
            indices[axis] = as_tensor(entry)
        else:
            result = select(result, axis, entry)
            continue
        axis += 1
    if indices:
        return _pick(result, indices, _are_adjacent(index), whole)
    return clone(x) if result is x else result


@method()
@writes("x", returns_it=False)
def __setitem__(x: Tensor, index: Any, value: TensorLike) -> None:
    x._check_gradient_is_kept(value)
    value = convert(as_tensor(value), x.dtype)
    if getattr(index, "dtype", None) == dtypes.bool_ and value.ndim == 0:
        mask = as_tensor(index)  # this case needs no count of the mask, so it can be traced
        _check_mask(mask, x, 0)
        covered = x.dims[: mask.ndim] + (1,) * (x.ndim - mask.ndim)
        assign(where(reshape_exactly(mask, covered), value, x), x)
        return
    _put_at(x, index, value)


@method()
def _put_at(
    x: Tensor, index: Any, value: Tensor, is_tracked: bool = True, whole: Tensor | None = None
) -> None:
    """As `_put`. An index that keeps to a slab costs only that slab."""
    shown = x if whole is None else whole
    if not (slab := _slab_of(x, index, deferred_writes_of(x))):
        _put(x, lambda places: _get(places, index, shown), value, is_tracked)
        return
    deferred = writes_for(x, slab.axis, is_tracked)
    dims = with_dim(x.dims, slab.axis, slab.span.length)
    with mode.using(grad_enabled=deferred.is_tracked):
        if (shape := covering_shape(dims, slab.within)) is not None:
            piece = reshape_exactly(stretched(own_copy(value), shape), dims)
        else:
            piece = deferred.slab(slab.span)
            _put_at(piece, slab.within, value, whole=shown)
    deferred.put(x, slab.span, piece, value)


def takeable(x: Tensor, axis: int) -> Tensor:
    """With an entry 0 on that axis for an unused index to point at, even if `x` has none."""
    if isinstance(size := x.dims[axis], int) and size:
        return x
    return apply(UNSLICE, x, axis=axis, start=0, size=size + 1, step=1)


def stretched(value: Tensor, shape: Shape) -> Tensor:
    """Broadcast as for an assignment, which may drop leading axes of size 1."""
    while value.ndim > len(shape) and value.dims[0] == 1:
        value = reshape_exactly(value, value.dims[1:])
    return value if value.dims == shape else apply(BROADCAST_TO, value, shape=shape)


@method()
def _put(
    x: Tensor, pick: Callable[[Tensor], Tensor], value: Tensor, is_tracked: bool = True
) -> None:
    """Write to the elements that `pick` selects. Unless tracked, gradients flow as before."""
    length = product(x.dims)
    targets = pick(reshape_exactly(positions(length), x.dims))
    value = stretched(value, targets.dims)
    if targets.size == 0:
        return
    writers = reshape_exactly(apply(LAST_WRITER, flatten(targets), length=length), x.dims)
    written = apply(TAKE, takeable(flatten(value), 0), writers.clip(0))
    if is_tracked:
        assign(where(writers >= 0, written, x), x)
    else:
        set_value(x, where(writers >= 0, written, x))


@method()
def index_select(x: TensorLike, index: TensorLike, axis: int = 0) -> Tensor:
    """The entries of `x` along `axis` that the vector `index` names, in its order.

    Example:
        >>> dpt.index_select(dpt.to_tensor([[1, 2, 3]]), dpt.to_tensor([2, 0]), axis=1).tolist()
        [[3, 1]]
    """
    x = as_tensor(x)
    return _pick(x, {one_axis(axis, x.ndim): as_tensor(index)}, adjacent=True, whole=x)


def _entries(x: Tensor, index: Any) -> list[Any]:
    """The index as None, slices, integers and integer tensors: no Ellipsis and no masks."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) <= x.ndim and _ONE_AXIS.issuperset(map(type, parts)):
        return list(parts)
    given = [_entry(entry) for entry in parts]
    widths = [
        0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1
        for entry in given
    ]
    if sum(widths) > x.ndim or sum(entry is ... for entry in given) > 1:
        raise IndexError(f"Too many indices for a tensor of shape {x.shape}.")
    entries: list[Any] = []
    axis = 0
    for entry, width in zip(given, widths, strict=True):
        if entry is ...:
            width = x.ndim - sum(widths)
            entries += [slice(None)] * width
        elif _is_mask(entry):
            if not width:
                raise IndexError("One boolean is not an index. Use None to add an axis.")
            _check_mask(entry, x, axis)
            entries += map(as_tensor, _true_positions(entry))
        else:
            entries.append(as_tensor(entry) if isinstance(entry, np.ndarray) else entry)
        axis += width
    return entries


def _are_adjacent(index: Any) -> bool:
    """Whether nothing stands between the arrays and integers, not even an empty Ellipsis."""
    picks = [
        position
        for position, entry in enumerate(index if isinstance(index, tuple) else (index,))
        if not (entry is None or entry is ... or isinstance(entry, slice))
    ]
    return picks[-1] - picks[0] < len(picks)


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice | Tensor | np.ndarray):
        return entry
    if isinstance(entry, list | tuple | range | bool):
        return np.array(entry, None if np.size(entry) else np.int64)
    return as_index(entry)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor | np.ndarray) and entry.dtype == dtypes.bool_


def _check_mask(mask: Tensor | np.ndarray, x: Tensor, axis: int) -> None:
    dims = mask.dims if isinstance(mask, Tensor) else mask.shape
    if not same_shape(dims, x.dims[axis : axis + mask.ndim]):
        raise IndexError(f"A mask of shape {list(mask.shape)} does not fit {x.shape}.")


def _true_positions(mask: Tensor | np.ndarray) -> Sequence[TensorLike]:
    if isinstance(mask, Tensor) and not can_read():
        return unbind(mask.nonzero(), 1)
    return np.nonzero(np.asarray(mask))


def _pick(x: Tensor, indices: dict[int, Tensor], adjacent: bool, whole: Tensor) -> Tensor:
    """Index several axes at once, by treating their combinations as the rows of one table."""
    axes = list(indices)
    others = [axis for axis in range(x.ndim) if axis not in indices]
    broadcast_shapes(*(index.dims for index in indices.values()))
    row = checked_index(indices[axes[0]], x.dims[axes[0]], whole)
    for axis in axes[1:]:
        row = row * size_of(x.dims[axis]) + checked_index(indices[axis], x.dims[axis], whole)
    table = x if axes + others == list(range(x.ndim)) else transpose(x, axes + others)
    table = reshape_exactly(table, (product(table.dims[: len(axes)]), *table.dims[len(axes) :]))
    picked = apply(TAKE, table, row)
    if axes[0] == 0 or not adjacent:
        return picked
    # Adjacent indices leave their result where they stood.
    order = list(range(row.ndim, picked.ndim))
    return transpose(picked, order[: axes[0]] + list(range(row.ndim)) + order[axes[0] :])


def checked_index(index: Tensor, size: Dim, x: Tensor, wraps: bool = True) -> Tensor:
    """Non-negative, and inside the axis even when the check fails, since it may be heard later.

    If it `wraps`, a negative one counts from the end.
    """
    if index.dtype.kind not in "iu" and index.size:
        raise TypeError(f"An index must hold integers or booleans, not {index.dtype}.")
    index, limit = coerce(index, dtypes.int64), size_of(size)
    bad = (index < (-limit if wraps else 0)) | (index >= limit)
    shape = shown_sizes(x.shape)
    forbid(bad, index, "Index {} is outside its axis, in a tensor of shape " + shape + ".", x.dtype)
    return where(bad, 0, where(index < 0, index + limit, index))
