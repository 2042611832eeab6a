"""Attention that draws its dropout factors where it uses them. Only the compiler makes these ops.

In place of `factors` they take `starts`, [batch, heads, queries, 1], which has the index of each
query's first pair among all the pairs; the draw's `key`; the `limit` below which noise drops a
pair; and the `scale` of those that are kept.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from dpt.ir.dims import product, same_shape
from dpt.ir.op import Cut, Draw, Op, Sample, Type, Typed
from dpt.ops.attention import ATTENTION, ATTENTION_GRADIENT
from dpt.ops.composites import DEFINITIONS, composite
from dpt.ops.creation import positions
from dpt.ops.logic import where
from dpt.ops.random import RANDOM, narrowed_noise
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply
from dpt.tensor.tensor import Tensor


def drawn_factors(index: Tensor, key: Tensor, limit: Tensor, scale: Tensor) -> Tensor:
    return where(narrowed_noise(apply(RANDOM, key, index), dtypes.float32) >= limit, scale, 0)


def _drawing(name: str, plain: Op, *first: Draw) -> Op:
    """The op that is `plain` but for its last input."""

    def infer(*inputs: Typed, **attrs: Any) -> list[Type]:
        *others, starts, key, limit, scale = inputs
        q = others[-4].shape
        if not (
            same_shape(starts.shape, (q[0], q[2], q[1], 1))
            and starts.dtype == key.dtype == dtypes.int64
            and all(product(x.shape) == 1 for x in (key, limit, scale))
        ):
            raise ValueError("it takes an index for each query, a key and two numbers")
        return plain.result_types([*others, Type((1, 1, 1, 1), scale.dtype)], attrs)

    def define(*inputs: Tensor, **attrs: Any) -> Sequence[Tensor]:
        *others, starts, key, limit, scale = inputs
        factors = drawn_factors(starts + positions(others[-3].dims[1]), key, limit, scale)
        return DEFINITIONS[plain](*others, factors, **attrs)

    def cuts(results: Sequence[Typed], *inputs: Typed, **attrs: Any) -> Iterator[Cut]:
        assert plain.cuts
        for cut in plain.cuts(results, *inputs[:-3], **attrs):
            yield Cut((*cut.inputs, None, None, None), cut.output)

    sequences = [Draw(shape, -1, 1) for shape in [(5, 2, 2, 2), (5, 3, 2, 2), (5, 3, 2, 1)]]
    draw = Draw((5, 2, 2, 1), 0, 99, int), Draw((), 0, 99, int), Draw((), 0.5, 0.5), Draw((), 1, 2)
    sample = Sample(*first, *sequences, Draw((5, 1, 1, 3)), *draw, causal=False)
    return composite(name, infer, define, cuts=cuts, samples=[sample])


DROPPED_ATTENTION = _drawing("dropped_attention", ATTENTION)
DROPPED_ATTENTION_GRADIENT = _drawing(
    "dropped_attention_gradient", ATTENTION_GRADIENT, Draw((5, 2, 2, 1), -1, 1)
)
