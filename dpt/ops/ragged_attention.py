"""Attention within each sample of ragged batches, [tokens, heads, width]. It is never saved.

After the queries, keys and values come a `bias` for each key, and the lengths of the queries and of
the keys. Dropout adds five inputs. A pair's index is its query's entry of `starts`,
[tokens, heads], plus its key's of `columns`. The other three are as in `dropped_attention.py`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dpt.ir.dims import Dim, product, same_shape
from dpt.ir.op import Cut, Draw, Sample, Type, Typed
from dpt.ir.program import describe
from dpt.ops.attention import ATTENTION, all_gradients
from dpt.ops.composites import DEFINITIONS, composite
from dpt.ops.creation import ones
from dpt.ops.dropped_attention import drawn_factors
from dpt.ops.lengths import sequence_mask
from dpt.ops.logic import where
from dpt.ops.padding import padded, unpadded
from dpt.ops.shapes import squeeze, transpose, unsqueeze
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply_all
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


class Padded(NamedTuple):
    """The inputs of `ATTENTION`, and where the queries and the keys lie in them."""

    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
    query_counts: Tensor
    key_counts: Tensor


def padded_inputs(inputs: Sequence[Tensor], widths: Sequence[Dim | None] = (None, None)) -> Padded:
    """Without `widths`, to the longest of the queries and of the keys."""
    q, k, v, bias, query_lengths, key_lengths, *dropout = inputs
    queries, keys = map(sequence_mask, (query_lengths, key_lengths), widths)
    bias = unsqueeze(where(keys != 0, padded(bias, keys), -math.inf), [1, 2])
    factors = ones((1, 1, 1, 1), bias.dtype)
    if dropout:
        starts, columns, *draw = dropout
        by_query = unsqueeze(transpose(padded(starts, queries), (0, 2, 1)), 3)
        factors = drawn_factors(by_query + unsqueeze(padded(columns, keys), [1, 2]), *draw)
    sequences = padded(q, queries), padded(k, keys), padded(v, keys)
    return Padded((*sequences, bias, factors), queries, keys)


def _attend(*inputs: Tensor, causal: bool) -> list[Tensor]:
    plain = padded_inputs(inputs)
    (result,) = DEFINITIONS[ATTENTION](*plain.inputs, causal=causal)
    return [unpadded(result, plain.query_counts, inputs[0].dims[0])]


def _gradients(g: Tensor, *inputs: Tensor, causal: bool) -> list[Tensor]:
    """Those of the first four inputs."""
    plain, queries, keys = padded_inputs(inputs)
    q, k, v, bias, _ = all_gradients(padded(g, queries), *plain, causal=causal)
    for_keys = (unpadded(x, keys, inputs[1].dims[0]) for x in (k, v, squeeze(bias, [1, 2])))
    return [unpadded(q, queries, inputs[0].dims[0]), *for_keys]


def _pullback(
    gs: Sequence[Tensor], results: Sequence[Tensor], *inputs: Tensor, causal: bool
) -> Sequence[Tensor | None]:
    if mode.grad_enabled or not inputs[3].stop_gradient:
        gradients = _gradients(gs[0], *inputs, causal=causal)
    else:
        gradients = apply_all(RAGGED_ATTENTION_GRADIENT, gs[0], *inputs, causal=causal)
    return [*gradients, *[None] * (len(inputs) - len(gradients))]


def _result_type(*inputs: Typed, causal: bool) -> list[Type]:
    q, k, v, bias, query_lengths, key_lengths, *dropout = inputs
    if not (
        len(q.shape) == len(k.shape) == len(v.shape) == 3
        and same_shape(q.shape[1:], k.shape[1:])
        and same_shape(k.shape[:2], v.shape[:2])
        and same_shape(bias.shape, k.shape[:1])
        and same_shape(query_lengths.shape, key_lengths.shape)
        and q.dtype == k.dtype == v.dtype == bias.dtype
        and query_lengths.dtype == key_lengths.dtype == dtypes.int64
    ):
        raise ValueError(f"{', '.join(map(describe, inputs[:6]))} do not fit")
    if dropout and not (
        same_shape(dropout[0].shape, q.shape[:2])
        and same_shape(dropout[1].shape, k.shape[:1])
        and all(x.dtype == dtypes.int64 for x in dropout[:3])
        and all(product(x.shape) == 1 for x in dropout[2:])
    ):
        raise ValueError("it takes indices for the queries and the keys, a key and two numbers")
    return [Type((*q.shape[:2], v.shape[2]), q.dtype)]


def _gradient_types(g: Typed, *inputs: Typed, causal: bool) -> list[Type]:
    (result,) = _result_type(*inputs, causal=causal)
    if g.dtype != result.dtype or not same_shape(g.shape, result.shape):
        raise ValueError(f"{describe(g)} is not a gradient of {describe(result)}")
    return [Type(x.shape, x.dtype) for x in inputs[:3]]


def _by_sample(results: Sequence[Typed], *inputs: Typed, causal: bool) -> Iterator[Cut]:
    yield Cut(tuple(0 if x.shape else None for x in inputs), (0,) * len(results), by_sample=True)


def _samples(*first: Draw) -> list[Sample]:
    sequences = [Draw(shape, -1, 1) for shape in [(6, 2, 2), (9, 2, 2), (9, 2, 1)]]
    inputs = *first, *sequences, Draw((9,)), Draw((3,), 2, 3, int), Draw((3,), 3, 4, int)
    return [Sample(*inputs, causal=True)]


RAGGED_ATTENTION = composite(
    "ragged_attention",
    _result_type,
    _attend,
    cuts=_by_sample,
    pullback=_pullback,
    samples=_samples(),
)
RAGGED_ATTENTION_GRADIENT = composite(
    "ragged_attention_gradient",
    _gradient_types,
    lambda *inputs, causal: _gradients(*inputs, causal=causal)[:3],
    cuts=_by_sample,
    samples=_samples(Draw((6, 2, 1), -1, 1)),
)
