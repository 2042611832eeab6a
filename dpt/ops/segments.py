"""Reductions over the rows that share an id."""

import operator

from dpt.ir.dims import Dim, Symbol, same_shape
from dpt.ops.arithmetic import add, divide, multiply, subtract
from dpt.ops.casting import convert, promote
from dpt.ops.checks import forbid
from dpt.ops.found_sizes import count_of, one_integer
from dpt.ops.indexing import SCATTER_ADD, TAKE, checked_index
from dpt.ops.logic import where
from dpt.ops.reductions import MAX
from dpt.ops.scattering import addable, as_column, averaged, count_uses, extreme_along
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method

_REDUCTIONS = ("sum", "mean", "max", "min")
_MESSAGES = {"add": add, "sub": subtract, "mul": multiply, "div": divide}


def segment_sum(data: TensorLike, segment_ids: TensorLike) -> Tensor:
    """The sum of the rows that have each id.

    Args:
        data: `[n, ...]`.
        segment_ids: `[n]`, integers from 0, in any order.

    Returns:
        A row for each id up to the largest. That of an id with no rows is zeros.

    Example:
        >>> dpt.geometric.segment_sum(dpt.to_tensor([1, 2, 4]), [0, 0, 2]).tolist()
        [3, 0, 4]
    """
    return _segments("sum", data, segment_ids)


def segment_mean(data: TensorLike, segment_ids: TensorLike) -> Tensor:
    """The mean of the rows that have each id. See `segment_sum`."""
    return _segments("mean", data, segment_ids)


def segment_max(data: TensorLike, segment_ids: TensorLike) -> Tensor:
    """The maximum of the rows that have each id. See `segment_sum`, and for ties `dpt.max`."""
    return _segments("max", data, segment_ids)


def segment_min(data: TensorLike, segment_ids: TensorLike) -> Tensor:
    """The minimum of the rows that have each id. See `segment_sum`, and for ties `dpt.max`."""
    return _segments("min", data, segment_ids)


@method()
def bincount(x: TensorLike, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 to the largest occurs.

    Args:
        x: `[n]`, integers from 0.
        weights: `[n]`, what each occurrence counts as. Integers give float64.
        minlength: The least length of the result.

    Example:
        >>> dpt.bincount(dpt.to_tensor([1, 3, 1])).tolist()
        [0, 2, 0, 1]
    """
    if operator.index(minlength) < 0:
        raise ValueError(f"bincount: minlength must not be negative, but is {minlength}.")
    rows = as_tensor(x if weights is None else weights)
    ids, size = _ids_and_size("bincount", x, rows, minlength)
    if weights is None:
        return count_uses(ids, size)
    if rows.ndim != 1:
        raise ValueError(f"bincount: the weights must be a vector, not shape {rows.shape}.")
    rows = rows if rows.is_floating_point() else convert(rows, dtypes.float64)
    return _reduced("sum", rows, ids, size)


def send_u_recv(
    x: TensorLike,
    src_index: TensorLike,
    dst_index: TensorLike,
    reduce_op: str = "sum",
    out_size: int | Tensor | None = None,
) -> Tensor:
    """Send each node's row along its edges, and combine what arrives. With nothing, that is 0.

    Args:
        x: `[nodes, ...]`.
        src_index: `[edges]`, the node that each edge leaves.
        dst_index: `[edges]`, the one that it reaches.
        reduce_op: `"sum"`, `"mean"`, `"max"` or `"min"`.
        out_size: The number of rows in the result. None or 0 is that of `x`.

    Example:
        >>> dpt.geometric.send_u_recv(dpt.to_tensor([1, 2, 4]), [0, 2], [1, 1]).tolist()
        [0, 5, 0]
    """
    x = as_tensor(x)
    return _received(_sent(x, src_index), dst_index, reduce_op, out_size, x)


def send_ue_recv(
    x: TensorLike,
    y: TensorLike,
    src_index: TensorLike,
    dst_index: TensorLike,
    message_op: str = "add",
    reduce_op: str = "sum",
    out_size: int | Tensor | None = None,
) -> Tensor:
    """As `send_u_recv`, but each row is first joined to its edge's row of `y`, `[edges, ...]`.

    `message_op` is `"add"`, `"sub"`, `"mul"` or `"div"`, and the two rows broadcast.
    """
    x = as_tensor(x)
    messages = _joined(_sent(x, src_index), as_tensor(y), message_op)
    return _received(messages, dst_index, reduce_op, out_size, x)


def send_uv(
    x: TensorLike,
    y: TensorLike,
    src_index: TensorLike,
    dst_index: TensorLike,
    message_op: str = "add",
) -> Tensor:
    """For each edge, its source's row of `x` joined to its target's of `y`. See `send_ue_recv`."""
    return _joined(_sent(as_tensor(x), src_index), _sent(as_tensor(y), dst_index), message_op)


def _sent(x: Tensor, given: TensorLike) -> Tensor:
    index = as_tensor(given)
    if not x.ndim or not index.ndim or index.dims[1:] not in ((), (1,)):
        raise ValueError(f"An index of shape {index.shape} cannot name rows of {x.shape}.")
    return apply(TAKE, x, checked_index(flatten(index), x.dims[0], x, wraps=False))


def _joined(left: Tensor, right: Tensor, message_op: str) -> Tensor:
    if message_op.lower() not in _MESSAGES:
        raise ValueError(f"message_op must be one of {list(_MESSAGES)}, not {message_op!r}.")
    if not same_shape(left.dims[:1], right.dims[:1]):
        raise ValueError(f"Shapes {left.shape} and {right.shape} must have a row for each edge.")
    rank = max(left.ndim, right.ndim)
    rows = [
        reshape_exactly(x, (x.dims[0], *(1,) * (rank - x.ndim), *x.dims[1:])) for x in (left, right)
    ]
    return _MESSAGES[message_op.lower()](*rows)


def _received(
    messages: Tensor, given: TensorLike, reduce_op: str, out_size: int | Tensor | None, x: Tensor
) -> Tensor:
    if reduce_op.lower() not in _REDUCTIONS:
        raise ValueError(f"reduce_op must be one of {_REDUCTIONS}, not {reduce_op!r}.")
    size: Dim = x.dims[0]
    if isinstance(out_size, Tensor):
        asked = one_integer(out_size, "out_size")
        size = count_of(flatten(where(asked > 0, asked, as_tensor(size))))
    elif isinstance(out_size, Symbol) or (out_size is not None and out_size > 0):
        size = out_size if isinstance(out_size, Symbol) else int(out_size)
    index = _vector("dst_index", given, messages)
    bad = (index < 0) | (index >= as_tensor(size))
    forbid(bad, index, "dst_index holds {}, which is not a row of the result.", x.dtype)
    return _reduced(reduce_op.lower(), messages, where(bad, 0, index), size)


def _segments(kind: str, data: TensorLike, segment_ids: TensorLike) -> Tensor:
    rows = as_tensor(data)
    return _reduced(kind, rows, *_ids_and_size(f"segment_{kind}", segment_ids, rows))


def _vector(name: str, given: TensorLike, rows: Tensor) -> Tensor:
    """An id for each row, as int64."""
    ids = as_tensor(given)
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"{name}: ids must be integers, not {ids.dtype}.")
    if (
        not ids.ndim
        or ids.dims[1:] not in ((), (1,))
        or not same_shape(ids.dims[:1], rows.dims[:1])
    ):
        raise ValueError(f"{name}: shape {ids.shape} is not one id for each row of {rows.shape}.")
    return convert(flatten(ids), dtypes.int64)


def _ids_and_size(name: str, given: TensorLike, rows: Tensor, least: int = 0) -> tuple[Tensor, Dim]:
    ids = _vector(name, given, rows)
    forbid(ids < 0, ids, f"{name}: ids must not be negative, but one is {{}}.", rows.dtype)
    ids = ids.clip(0)
    return ids, count_of((apply(MAX, ids, axes=(0,)) + 1).clip(least))


def _reduced(kind: str, rows: Tensor, ids: Tensor, size: Dim) -> Tensor:
    (rows,) = promote(rows, at_least="i")
    if kind in ("sum", "mean"):
        result = apply(SCATTER_ADD, addable(rows), ids, rows=size)
    else:
        index = broadcast_to(as_column(ids, rows), rows.dims)
        result = extreme_along(rows, index, 0, size, largest=kind == "max")
    if kind != "sum":
        counts = as_column(count_uses(ids, size), rows)
        result = averaged(result, counts) if kind == "mean" else where(counts > 0, result, 0)
    return convert(result, rows.dtype)
