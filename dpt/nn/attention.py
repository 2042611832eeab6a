"""Attention, as a function and as a layer with its projections."""

import math
from typing import Any, NamedTuple

from dpt.ir.dims import Shape, same_shape, with_dim
from dpt.ir.kinds import is_float, is_half
from dpt.nn.dense import Linear
from dpt.nn.dropout import dropout, next_draw
from dpt.nn.layer import Layer
from dpt.nn.parameters import ParamAttrLike
from dpt.nn.phases import while_training
from dpt.nn.shared_attrs import one_each
from dpt.ops.attention import (
    ATTENTION,
    attention_weights,
    score_shape,
    stretches_to,
    weighted_values,
)
from dpt.ops.casting import convert, promote, widened
from dpt.ops.creation import ones, positions, size_of, zeros
from dpt.ops.logic import where
from dpt.ops.padding import former_places, places_in, unpadded, with_lengths
from dpt.ops.ragged_attention import RAGGED_ATTENTION, padded_inputs
from dpt.ops.sequences import lengths_of
from dpt.ops.shapes import broadcast_to, flatten, reshape_exactly, transpose, unsqueeze
from dpt.ops.slicing import concat
from dpt.runtime.ragged_kernels import can_skip_padding
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.mode import current_device, mode
from dpt.tensor.tensor import Tensor, TensorLike

_SWAP = (0, 2, 1, 3)
"""Between [batch, length, heads, width] and a cache's [batch, heads, length, width]."""
_LONGEST_SAMPLE = 2**20
"""Dropout numbers the pairs of a batch that was never padded as if it had this width."""


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
) -> Tensor:
    """Attention: `softmax(query @ key.T / sqrt(width) + mask) @ value`, for each head.

    In ragged batches, `[tokens, heads, width]`, each sample's queries see that sample's keys, and a
    mask has one entry for each key: `[tokens]`.

    Args:
        query: `[batch, queries, heads, width]`.
        key: `[batch, keys, key heads, width]`. With fewer heads than the query, each serves that
            many neighbouring heads of it.
        value: `[batch, keys, key heads, value width]`.
        attn_mask: Broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scores;
            booleans and integers hide the keys for which they are 0.
        dropout_p: The share of the attention weights to drop.
        is_causal: Whether query i sees only keys 0 to i.
        training: Whether dropout applies.

    Returns:
        `[batch, queries, heads, value width]`. A query that sees no key gives zeros.

    Example:
        >>> query, key = dpt.randn([2, 5, 4, 8]), dpt.randn([2, 5, 2, 8])
        >>> F.scaled_dot_product_attention(query, key, key, is_causal=True).shape
        [2, 5, 4, 8]
    """
    return _attend(query, key, value, attn_mask, dropout_p, is_causal, training, False)[0]


def _attend(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    mask: TensorLike | None,
    p: float | Tensor,
    is_causal: bool,
    training: bool,
    need_weights: bool,
) -> list[Tensor]:
    """The result, and the weights if they are needed."""
    q, k, v = promote(query, key, value, at_least="f")
    if q._lengths is not None and q.ndim == 3:
        if need_weights:
            raise ValueError("attention: need_weights takes a padded batch; see F.sequence_pad.")
        return [_attend_ragged(q, k, v, mask, p, bool(is_causal), training)]
    group = _group_size(q, k, v)
    try:
        scores = score_shape(q.dims, _with_heads(k, group), _with_heads(v, group))
    except ValueError as error:
        raise ValueError(f"attention: {error}") from None
    dtype, single = dtypes.float32 if is_half(q.dtype) else q.dtype, (1, 1, 1, 1)
    bias = zeros(single, dtype) if mask is None else convert(_bias(mask, scores), dtype)
    drops = training and (isinstance(p, Tensor) or p != 0)
    factors = dropout(ones(scores if drops else single, dtype), p, training=training)
    if group == 1:
        return _weighted(q, k, v, bias, factors, is_causal, need_weights)
    if q.dims[1] != 1 or is_causal or need_weights:
        k, v = _repeated(k, group), _repeated(v, group)
        return _weighted(q, k, v, bias, factors, is_causal, need_weights)
    # In decoding, a group's heads stand as the queries of one head, so the cache is not copied.
    q, bias, factors = (_heads_as_queries(x, group) for x in (transpose(q, _SWAP), bias, factors))
    (result,) = _weighted(transpose(q, _SWAP), k, v, bias, factors, False, False)
    return [reshape_exactly(transpose(result, _SWAP), (scores[0], 1, scores[1], v.dims[3]))]


def _attend_ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: TensorLike | None,
    p: float | Tensor,
    is_causal: bool,
    training: bool,
) -> Tensor:
    lengths = lengths_of(q, "attention"), lengths_of(k, "attention of a ragged query")
    if not (
        k.ndim == v.ndim == 3
        and same_shape(lengths[0].dims, lengths[1].dims)
        and same_shape((q.dims[2], *k.dims[:2]), (k.dims[2], *v.dims[:2]))
        and 0 not in (k.dims[1], k.dims[2])
        and q.shape[1] % k.shape[1] == 0
    ):
        raise ValueError(
            f"attention: a ragged query of shape {q.shape}, a key of {k.shape} and a value of "
            f"{v.shape} do not fit. They must be [tokens, heads, width] of as many samples, with "
            "one width for query and key, and a number of key heads that divides the query's."
        )
    dtype = dtypes.float32 if is_half(q.dtype) else q.dtype
    if mask is not None and not same_shape((mask := as_tensor(mask)).dims, k.dims[:1]):
        raise ValueError(
            f"attention: a ragged batch's mask has one entry for each key, not shape {mask.shape}."
        )
    bias = zeros(k.dims[:1], dtype) if mask is None else convert(_as_bias(mask), dtype)
    group = q.shape[1] // k.shape[1]
    sequences = [q, *(x if group == 1 else _repeated(x, group) for x in (k, v))]

    def attend(*dropout: Tensor) -> Tensor:
        if can_skip_padding(dtype):
            rounded = mode.precision or q.dtype
            inputs = *(widened(convert(x, rounded)) for x in sequences), bias, *lengths, *dropout
            result = apply(RAGGED_ATTENTION, *inputs, causal=is_causal)
            result._strength = q._strength
            return with_lengths(convert(result, rounded), lengths[0])
        widths = [places.width if places else None for places in map(former_places, (q, k))]
        plain = padded_inputs([*sequences, bias, *lengths, *dropout], widths)
        (result,) = _weighted(*plain.inputs, is_causal, False)
        return with_lengths(unpadded(result, plain.query_counts, q.dims[0]), lengths[0])

    def train() -> Tensor:
        draw = next_draw(p, dtype)
        return attend(*_pair_indices(q, k), *draw) if draw else attend()

    return while_training(train, attend) if training else attend()


def _pair_indices(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms of a pair's index in the scores of a padded batch: [queries, heads] and [keys]."""
    queries, keys = (former_places(x) or places_in(x, _LONGEST_SAMPLE) for x in (q, k))
    heads, height = q.dims[1], size_of(queries.width)
    firsts = unsqueeze(queries.rows * (heads * height) + queries.columns, 1)
    return (firsts + positions(heads) * height) * size_of(keys.width), keys.columns


def _group_size(q: Tensor, k: Tensor, v: Tensor) -> int:
    """How many of the query's heads share one of the key's. 1 if the shapes allow no groups."""
    if not q.ndim == k.ndim == v.ndim == 4:
        return 1
    heads, shared = q.dims[2], k.dims[2]
    if not (isinstance(heads, int) and isinstance(shared, int) and heads > shared > 0):
        return 1
    fits = same_shape((q.dims[0], q.dims[3]), (k.dims[0], k.dims[3]))
    return (
        heads // shared
        if fits and same_shape(k.dims[:3], v.dims[:3]) and heads % shared == 0
        else 1
    )


def _with_heads(x: Tensor, group: int) -> Shape:
    return x.dims if group == 1 else with_dim(x.dims, x.ndim - 2, x.dims[-2] * group)


def _repeated(x: Tensor, group: int) -> Tensor:
    *leading, width = x.dims
    copies = broadcast_to(reshape_exactly(x, (*leading, 1, width)), (*leading, group, width))
    return reshape_exactly(copies, _with_heads(x, group))


def _heads_as_queries(x: Tensor, group: int) -> Tensor:
    """From [batch, heads, 1, n] to [batch, heads / group, group, n], unless it broadcasts."""
    samples, heads, _, last = x.dims
    return x if heads == 1 else reshape_exactly(x, (samples, heads // group, group, last))


def _weighted(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    factors: Tensor,
    is_causal: bool,
    need_weights: bool,
) -> list[Tensor]:
    # The one op hides its weights, and has no products in 16 bits.
    dtype = mode.precision if mode.precision and q.dtype != dtypes.float64 else q.dtype
    if not (need_weights or (is_half(dtype) and current_device().gains_by_halves)):
        sequences = (widened(convert(x, dtype)) for x in (q, k, v))
        result = apply(ATTENTION, *sequences, bias, factors, causal=bool(is_causal))
        result._strength = q._strength
        return [convert(result, dtype)]
    weights = attention_weights(q, k, bias, is_causal) * factors
    result = weighted_values(weights, v)
    return [result, convert(weights, result.dtype)] if need_weights else [result]


def _bias(attn_mask: TensorLike, scores: Shape) -> Tensor:
    mask = as_tensor(attn_mask)
    if not stretches_to(mask.dims, scores):
        raise ValueError(
            f"attention: a mask of shape {mask.shape} does not broadcast to the scores' "
            f"[batch, heads, queries, keys], which is {list(scores)}."
        )
    return _as_bias(reshape_exactly(mask, (1,) * (4 - mask.ndim) + mask.dims))


def _as_bias(mask: Tensor) -> Tensor:
    return widened(mask) if is_float(mask.dtype) else where(mask != 0, 0.0, -math.inf)


class MultiHeadAttention(Layer):
    """Attention between sequences of shape [batch, length, features], or between ragged batches.

    Masks are as in `scaled_dot_product_attention`, but as in Paddle a hidden key's score falls by
    1e9, so a query that is to see no key sees them all.

    Args:
        embed_dim: The number of features of the query and the output.
        num_heads: The number of heads, which divides `embed_dim`.
        dropout: The share of the attention weights to drop.
        kdim: The number of features of the key; by default `embed_dim`.
        vdim: That of the value.
        need_weights: Whether a call also gives the weights, `[batch, heads, queries, keys]`.
        weight_attr: For the four projections.
        bias_attr: For their biases. False leaves them out.
        num_kv_heads: How many heads the keys and values have, if fewer than `num_heads`.

    Example:
        >>> nn.MultiHeadAttention(8, 4, num_kv_heads=2)(dpt.randn([3, 5, 8])).shape
        [3, 5, 8]
    """

    class Cache(NamedTuple):
        """The keys and values so far, which each call extends: [batch, heads, length, width]."""

        k: Tensor
        v: Tensor

    class StaticCache(NamedTuple):
        """Keys and values that take the place of a call's own."""

        k: Tensor
        v: Tensor

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        kdim: int | None = None,
        vdim: int | None = None,
        need_weights: bool = False,
        weight_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        num_kv_heads: int | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"embed_dim must be a positive multiple of num_heads, but they are {embed_dim} "
                f"and {num_heads}."
            )
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if self.num_kv_heads < 1 or num_heads % self.num_kv_heads:
            raise ValueError(
                f"num_heads must be a multiple of num_kv_heads, but they are {num_heads} and "
                f"{num_kv_heads}."
            )
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.need_weights = dropout, need_weights
        square, shared = (embed_dim, embed_dim), self.num_kv_heads * self.head_dim
        sizes = square, (self.kdim, shared), (self.vdim, shared), square
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(*size, weight, bias)
            for size, weight, bias in zip(
                sizes, one_each(weight_attr, 4), one_each(bias_attr, 4), strict=True
            )
        )

    def forward(
        self,
        query: TensorLike,
        key: TensorLike | None = None,
        value: TensorLike | None = None,
        attn_mask: TensorLike | None = None,
        cache: Cache | StaticCache | None = None,
    ) -> Any:
        """The result; or a tuple of it, the weights if `need_weights`, and the cache if given."""
        q = self._heads(self.q_proj, query, self.num_heads)
        sources = (query if x is None else x for x in (key, value))
        if not isinstance(cache, self.Cache | self.StaticCache):
            k, v = self._keys_and_values(*sources)
        else:
            if isinstance(cache, self.Cache):
                k, v = self.compute_kv(*sources)
                cache = self.Cache(concat([cache.k, k], 2), concat([cache.v, v], 2))
            k, v = (transpose(x, _SWAP) for x in cache)
        mask = None if attn_mask is None else as_tensor(attn_mask)
        if mask is not None and not is_float(mask.dtype):
            mask = where(mask != 0, 0.0, -1e9)
        heads, *rest = _attend(q, k, v, mask, self.dropout, False, self.training, self.need_weights)
        result = self.out_proj(flatten(heads, -2))
        extras = rest if cache is None else [*rest, cache]
        return (result, *extras) if extras else result

    def compute_kv(self, key: TensorLike, value: TensorLike) -> tuple[Tensor, Tensor]:
        """Projected, and laid out as in a cache."""
        k, v = self._keys_and_values(key, value)
        if k.ndim == 3:
            raise ValueError("A cache takes a padded batch, not a ragged one; see F.sequence_pad.")
        return transpose(k, _SWAP), transpose(v, _SWAP)

    def gen_cache(
        self, key: TensorLike, value: TensorLike | None = None, type: type = Cache
    ) -> Cache | StaticCache:
        """A StaticCache of their projections; or a Cache that holds them, empty with no `value`."""
        if type is self.StaticCache:
            return self.StaticCache(*self.compute_kv(key, key if value is None else value))
        if value is not None:
            return self.Cache(as_tensor(key), as_tensor(value))
        shape = as_tensor(key).dims[0], self.num_kv_heads, 0, self.head_dim
        return self.Cache(*(zeros(shape, self.k_proj.weight.dtype) for _ in "kv"))

    def _keys_and_values(self, key: TensorLike, value: TensorLike) -> tuple[Tensor, Tensor]:
        heads = self.num_kv_heads
        return self._heads(self.k_proj, key, heads), self._heads(self.v_proj, value, heads)

    def _heads(self, projection: Linear, sequences: TensorLike, count: int) -> Tensor:
        x = as_tensor(sequences)
        if x.ndim != 3 and (x.ndim != 2 or x._lengths is None):
            expected = f"[batch, length, {projection.weight.shape[0]}]"
            raise ValueError(f"MultiHeadAttention takes inputs of shape {expected}, not {x.shape}.")
        return reshape_exactly(projection(x), (*x.dims[:-1], count, self.head_dim))

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"
