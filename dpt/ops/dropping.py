"""The op at the heart of dropout. Drawing the noise and scaling are ops of their own."""

from typing import Any

from dpt.ir.dims import broadcast_shapes
from dpt.ir.op import Draw, Op, Sample, Type, Typed, from_input
from dpt.ops.casting import convert
from dpt.ops.families import broadcast_cuts
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Strength, Tensor


def _dropped(x: Typed, kept: Typed, p: Typed, dropout_prob: Any) -> Type:
    return Type(broadcast_shapes(x.shape, kept.shape, p.shape), x.dtype)


# It takes a mask, since the backward pass keeps its inputs and the noise is four times as large.
# `p` has done its work by then, and is an input only so that the attribute can name it.
DROPOUT: Op = Op(
    "dropout",
    _dropped,
    lambda xp, x, kept, p, dropout_prob: xp.where(kept, x, xp.zeros(p.shape, x.dtype)),
    [lambda g, y, x, kept, p, **attrs: apply(DROPOUT, g, kept, p, **attrs)._sum_to(x.dims)],
    broadcast_cuts,
    expression="y ? x : 0",
    elementwise=True,
    samples=[
        Sample(Draw((5, 3)), Draw((5, 3), kind=bool), Draw((), 0.5, 0.5), dropout_prob=0.5),
        Sample(Draw((5, 3)), Draw((5, 1), kind=bool), Draw((1,), 0, 1), dropout_prob=from_input(2)),
    ],
    tensor_attrs=["dropout_prob"],
)


def drop(x: Tensor, noise: Tensor, p: float | Tensor) -> Tensor:
    """Zero `x` where the noise is below `p`. A loop takes even a fixed `p` as an input."""
    limit = as_tensor(p)
    if limit._strength < Strength.TENSOR:
        limit = convert(limit, noise.dtype)
    shown = from_input(2) if isinstance(p, Tensor) else float(p)
    result = apply(DROPOUT, x, noise >= limit, limit, dropout_prob=shown)
    result._strength = x._strength  # `p` has no say in it
    return result
