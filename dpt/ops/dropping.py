"""The op at the heart of dropout. Drawing the noise and scaling are ops of their own."""

from typing import Any

from dpt.ir.dims import broadcast_shapes
from dpt.ir.op import Draw, Op, Sample, Type, Typed, from_input
from dpt.ops.casting import convert
from dpt.ops.families import broadcast_cuts
from dpt.tensor.dispatch import apply, as_tensor
from dpt.tensor.tensor import Firmness, Tensor


def _dropped(x: Typed, noise: Typed, p: Typed, dropout_prob: Any) -> Type:
    return Type(broadcast_shapes(x.shape, noise.shape, p.shape), x.dtype)


DROPOUT: Op = Op(
    "dropout",
    _dropped,
    lambda xp, x, noise, p, dropout_prob: xp.where(noise >= p, x, 0),
    [lambda g, y, x, noise, p, **attrs: apply(DROPOUT, g, noise, p, **attrs)._sum_to(x.dims)],
    broadcast_cuts,
    expression="y >= z ? x : 0",
    elementwise=True,
    samples=[
        Sample(Draw((5, 3)), Draw((5, 3), 0, 1), Draw((), 0.5, 0.5), dropout_prob=0.5),
        Sample(Draw((5, 3)), Draw((5, 1), 0, 1), Draw((1,), 0.4, 0.6), dropout_prob=from_input(2)),
    ],
    tensor_attrs=["dropout_prob"],
)


def drop(x: Tensor, noise: Tensor, p: float | Tensor) -> Tensor:
    """Zero `x` where the noise is below `p`. A loop takes even a fixed `p` as an input."""
    limit = as_tensor(p)
    if limit._firmness < Firmness.TENSOR:
        limit = convert(limit, noise.dtype)
    shown = from_input(2) if isinstance(p, Tensor) else float(p)
    result = apply(DROPOUT, x, noise, limit, dropout_prob=shown)
    result._firmness = x._firmness  # the noise has no say in it
    return result
