"""Between padded batches, [batch, length, ...], and ragged ones, [tokens, ...]."""

from typing import NamedTuple

from dpt.ir.dims import Dim, product, same_shape
from dpt.ops.casting import convert
from dpt.ops.checks import forbid
from dpt.ops.creation import positions, size_of
from dpt.ops.found_sizes import count_of
from dpt.ops.lengths import checked_lengths, sequence_mask
from dpt.ops.logic import where
from dpt.ops.reductions import cumsum, sum
from dpt.ops.sequences import POOL, REPEAT, lengths_of
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly, unsqueeze
from dpt.tensor import dtypes
from dpt.tensor.dispatch import alias, apply, as_tensor
from dpt.tensor.tensor import Tensor, TensorLike


class Places(NamedTuple):
    """Each token's row and column in a padded batch of some width, and its flat index there."""

    rows: Tensor
    columns: Tensor
    width: Dim
    indices: Tensor
    """[tokens, 1]"""

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, width: Dim) -> "Places":
        return cls(rows, columns, width, unsqueeze(rows * size_of(width) + columns, 1))


class _UnpaddedLengths(Tensor):
    """Lengths that remember the padded batch, so that dropout can draw the mask that it would."""

    places: Places


def former_places(x: Tensor) -> Places | None:
    """None unless `x` was computed, token by token, from a result of `sequence_unpad`."""
    return x._lengths.places if isinstance(x._lengths, _UnpaddedLengths) else None


def places_in(x: Tensor, width: Dim) -> Places:
    """Those of a ragged batch if it were padded on the right."""
    lengths, tokens = lengths_of(x, "sequence_positions"), x.dims[:1]
    rows = apply(REPEAT, positions(lengths.dims[0]), lengths, shape=tokens)
    starts = apply(REPEAT, cumsum(lengths, 0) - lengths, lengths, shape=tokens)
    return Places.of(rows, positions(tokens[0]) - starts, width)


def padded(x: Tensor, counts: Tensor) -> Tensor:
    """`counts`, [batch, length], is 1 where a token goes. The other places get zeros."""
    rows = with_lengths(apply(POOL, x, flatten(counts)), None)
    return reshape_exactly(rows, (*counts.dims, *x.dims[1:]))


def unpadded(x: Tensor, counts: Tensor, tokens: Dim) -> Tensor:
    rows = reshape_exactly(x, (product(counts.dims), *x.dims[2:]))
    return apply(REPEAT, rows, flatten(counts), shape=(tokens, *x.dims[2:]))


def with_lengths(x: Tensor, lengths: Tensor | None) -> Tensor:
    """For a tensor that an op has just made."""
    x._lengths = lengths
    return x


def sequence_unpad(x: TensorLike, length: TensorLike) -> Tensor:
    """The tokens of a padded batch, as a ragged batch.

    Dropout draws for them the mask that it would for the padded batch.

    Args:
        x: [batch, length, ...]. The result is [tokens, ...].
        length: How many tokens each row begins with, [batch]; or a mask, [batch, length], which is
            0 for padding wherever that is.

    Example:
        >>> ids = F.sequence_unpad([[5, 6, 0], [0, 0, 7]], [[1, 1, 0], [0, 0, 1]])
        >>> ids.tolist(), F.sequence_positions(ids).tolist()
        ([5, 6, 7], [0, 1, 0])
    """
    x, length = as_tensor(x), as_tensor(length)
    if x.ndim < 2:
        raise ValueError(f"sequence_unpad takes [batch, length, ...], not shape {x.shape}.")
    rows, width = x.dims[:2]
    if length.ndim == 1:
        checked = checked_lengths(length, "sequence_unpad: length", rows, width, x.dtype)
        counts = sequence_mask(checked, width)
    elif same_shape(length.dims, (rows, width)):
        counts = convert(length != 0, dtypes.int64)
    else:
        raise ValueError(
            f"sequence_unpad: a mask of shape {length.shape} does not fit a batch of {x.shape}."
        )
    tokens = count_of(flatten(counts))
    lengths = _UnpaddedLengths(sum(counts, 1)._data)
    grids = (broadcast_to(index, counts.dims) for index in (positions(rows, 1), positions(width)))
    in_rows, in_columns = (unpadded(grid, counts, tokens) for grid in grids)
    lengths.places = Places.of(in_rows, in_columns, width)
    return with_lengths(unpadded(x, counts, tokens), lengths)


def sequence_pad(
    x: TensorLike, pad_value: float, maxlen: Dim | None = None, *, mask: TensorLike | None = None
) -> tuple[Tensor, Tensor]:
    """A ragged batch as a padded one, [batch, length, ...], and its lengths.

    Args:
        x: The tokens, [tokens, ...].
        pad_value: What the other places hold.
        maxlen: The padded length. By default, the whole batch's longest.
        mask: In place of `maxlen`, where the tokens go: [batch, length], and 0 for padding. Without
            it, each row begins with its tokens.

    Example:
        >>> batch, lengths = F.sequence_pad([np.array([5, 6]), np.array([7])], -1)
        >>> batch.tolist(), lengths.tolist()
        ([[5, 6], [7, -1]], [2, 1])
    """
    x = as_tensor(x)
    lengths = lengths_of(x, "sequence_pad")
    if mask is None:
        counts = sequence_mask(lengths, maxlen)
    elif maxlen is not None:
        raise ValueError("sequence_pad takes a maxlen or a mask, not both.")
    elif (mask := as_tensor(mask)).ndim == 2 and same_shape(mask.dims[:1], lengths.dims):
        counts = convert(mask != 0, dtypes.int64)
    else:
        raise ValueError(
            f"sequence_pad: a mask of shape {mask.shape} is not [batch, length] for "
            f"{lengths.shape[0]} samples."
        )
    if mask is not None or maxlen is not None:
        given = "maxlen" if mask is None else "row of the mask"
        message = f"sequence_pad: a sample of {{}} tokens does not fit its {given}."
        forbid(sum(counts, 1) != lengths, lengths, message, x.dtype)
    result = padded(x, counts)
    if isinstance(pad_value, Tensor) or pad_value != 0:
        is_token = reshape_exactly(counts != 0, counts.dims + (1,) * (x.ndim - 1))
        result = convert(where(is_token, result, pad_value), x.dtype)
    return result, alias(lengths, is_tracked=False)


def sequence_positions(x: TensorLike) -> Tensor:
    """Each token's position in its own sample of a ragged batch, counted from 0: int64 [tokens].

    Example:
        >>> F.sequence_positions([np.array([5, 6, 9]), np.array([7])]).tolist()
        [0, 1, 2, 0]
    """
    x = as_tensor(x)
    return with_lengths(places_in(x, 0).columns, x._lengths)
