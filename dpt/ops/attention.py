"""Attention, on queries, keys and values of shape [batch, length, heads, width].

`bias` is added to the scores and `factors` multiply the weights. Both broadcast to
[batch, heads, queries, keys]. The gradient works the weights out again, so none are kept.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from dpt.ir.dims import Shape, may_equal, same_shape
from dpt.ir.kinds import is_float
from dpt.ir.op import Cut, Draw, Sample, Type, Typed
from dpt.ir.program import describe
from dpt.ops.casting import convert, detach, widened
from dpt.ops.composites import composite
from dpt.ops.creation import positions, size_of
from dpt.ops.functions import exp
from dpt.ops.linalg import matmul
from dpt.ops.logic import where
from dpt.ops.reductions import MAX, sum
from dpt.ops.shapes import transpose
from dpt.tensor.dispatch import apply, apply_all
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Tensor


def score_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    if not (
        len(q) == len(k) == len(v) == 4
        and same_shape((q[0], *q[2:]), (k[0], *k[2:]))
        and same_shape(k[:3], v[:3])
        and q[3] != 0
    ):
        raise ValueError(
            f"a query of shape {list(q)}, a key of {list(k)} and a value of {list(v)} do not fit. "
            "They must be [batch, length, heads, width], where key and value have one length, "
            "query and key one width, and the key's number of heads divides the query's."
        )
    return q[0], q[2], q[1], k[1]


def stretches_to(shape: Shape, scores: Shape) -> bool:
    pairs = zip(shape[::-1], scores[::-1], strict=False)
    return len(shape) <= len(scores) and all(a == 1 or may_equal(a, b) for a, b in pairs)


def attention_weights(q: Tensor, k: Tensor, bias: Tensor, causal: bool) -> Tensor:
    """In at least single precision. A query that may see no key gets zeros."""
    scores = widened(matmul(_by_head(_scaled(q, q)), _by_head(k), transpose_y=True)) + bias
    if causal:
        scores = where(positions(k.dims[1]) <= positions(q.dims[1], 1), scores, -math.inf)
    top = apply(MAX, detach(scores), axes=(3,))
    is_blind = top == -math.inf
    weights = exp(scores - where(is_blind, 0, top))
    return weights / where(is_blind, 1, sum(weights, 3, keepdim=True))


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return _by_head(matmul(convert(weights, v.dtype), _by_head(v)))


def _by_head(x: Tensor) -> Tensor:
    """Its own inverse."""
    return transpose(x, (0, 2, 1, 3))


def _scaled(x: Tensor, q: Tensor) -> Tensor:
    return x * size_of(q.dims[3]) ** -0.5


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, factors: Tensor, causal: bool
) -> list[Tensor]:
    return [weighted_values(attention_weights(q, k, bias, causal) * factors, v)]


def all_gradients(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, factors: Tensor, *, causal: bool
) -> list[Tensor]:
    weights = attention_weights(q, k, bias, causal)
    pulls = matmul(_by_head(g), _by_head(v), transpose_y=True)
    weighted = pulls * factors * weights
    scores = weighted - weights * sum(weighted, 3, keepdim=True)
    gradients = [
        _scaled(weighted_values(scores, k), q),
        _scaled(weighted_values(transpose(scores, (0, 1, 3, 2)), q), q),
        weighted_values(transpose(weights * factors, (0, 1, 3, 2)), g),
        scores._sum_to(bias.dims),
        (pulls * weights)._sum_to(factors.dims),
    ]
    return [convert(gradient, q.dtype) for gradient in gradients]


def _pullback(
    gs: Sequence[Tensor], results: Sequence[Tensor], *inputs: Tensor, **attrs: Any
) -> Sequence[Tensor | None]:
    if mode.grad_enabled or not all(x.stop_gradient for x in inputs[3:]):
        return all_gradients(gs[0], *inputs, **attrs)
    return [*apply_all(ATTENTION_GRADIENT, gs[0], *inputs, **attrs), None, None]


def _result_type(
    q: Typed, k: Typed, v: Typed, bias: Typed, factors: Typed, *, causal: bool
) -> list[Type]:
    inputs, scores = (q, k, v, bias, factors), score_shape(q.shape, k.shape, v.shape)
    if not is_float(q.dtype) or any(x.dtype != q.dtype for x in inputs):
        raise ValueError(f"{', '.join(map(describe, inputs))} must be floats of one type")
    for x in (bias, factors):
        if len(x.shape) != 4 or not stretches_to(x.shape, scores):
            raise ValueError(f"shape {list(x.shape)} does not fit scores of shape {list(scores)}")
    if not isinstance(causal, bool):
        raise ValueError(f"causal must be true or false, not {causal!r}")
    return [Type((*q.shape[:3], v.shape[3]), q.dtype)]


def _gradient_types(g: Typed, *inputs: Typed, **attrs: Any) -> list[Type]:
    (result,) = _result_type(*inputs, **attrs)
    if g.dtype != result.dtype or not same_shape(g.shape, result.shape):
        raise ValueError(f"{describe(g)} is not a gradient of {describe(result)}")
    return [Type(x.shape, x.dtype) for x in inputs[:3]]


def _cuts(results: Sequence[Typed], *inputs: Typed, **attrs: Any) -> Iterator[Cut]:
    """By sample or by head."""
    *sequences, bias, factors = inputs
    for axis, in_scores in [(0, 0), (2, 1)]:
        size = sequences[0].shape[axis]
        pairs = [None if x.shape[in_scores] == 1 != size else in_scores for x in (bias, factors)]
        yield Cut((*[axis] * len(sequences), *pairs), (axis,) * len(results))


def _samples(*first: Draw) -> list[Sample]:
    sequences = [Draw(shape, -1, 1) for shape in [(5, 2, 2, 2), (5, 3, 2, 2), (5, 3, 2, 1)]]
    return [
        Sample(*first, *sequences, Draw(bias), Draw(factors, 0, 1), causal=causal)
        for bias, factors, causal in [
            ((5, 1, 1, 3), (1, 1, 1, 1), True),
            ((1, 1, 2, 3), (5, 2, 2, 3), False),
        ]
    ]


ATTENTION = composite(
    "attention", _result_type, _attend, cuts=_cuts, pullback=_pullback, samples=_samples()
)
ATTENTION_GRADIENT = composite(
    "attention_gradient",
    _gradient_types,
    lambda *inputs, **attrs: all_gradients(*inputs, **attrs)[:3],
    cuts=_cuts,
    samples=_samples(Draw((5, 2, 2, 1), -1, 1)),
)
