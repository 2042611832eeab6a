"""Matrix products, norms and dropout, and the operators that the standard defines by others."""

from typing import Any

import dpt
from dpt import Tensor, nn
from dpt.ir.dims import is_bound
from dpt.nn import functional as F
from dpt.onnx.importing.converters.table import Context, Known, Raw, converts
from dpt.onnx.importing.graph import Input
from dpt.onnx.importing.values import Value, fixed, one
from dpt.ops.axes import one_axis
from dpt.ops.casting import convert, widened


@converts("MatMul")
def matmul(x: Tensor, y: Tensor) -> Tensor:
    return dpt.matmul(x, y)


@converts("Linear", folds=False)
def linear(x: Tensor, layer: nn.Layer, addend: Tensor | None = None) -> Tensor:
    """No operator of ONNX's, but what `rewrites` makes of a product with a weight."""
    return layer(x) if addend is None else layer(x) + addend


@converts("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if b.ndim != 2:
        raise ValueError("its second input must be a matrix")
    y = dpt.matmul(a, b, bool(transA), bool(transB))
    dtype, y = y.dtype, y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return convert(y, dtype)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return dpt.einsum(equation, *operands)


@converts("BatchNormalization", folds=False)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    context: Context,
) -> tuple[Tensor, ...]:
    """In training it moves the statistics in place."""
    if x.ndim == 1:
        options: Any = {"epsilon": epsilon, "momentum": momentum, "training_mode": training_mode}
        y, *rest = batch_norm(x[:, None], scale, bias, mean, variance, **options, context=context)
        return y[:, 0], *rest
    is_training = bool(training_mode) and context.training
    y = F.batch_norm(x, mean, variance, scale, bias, is_training, momentum, epsilon)
    return (y, mean.clone(), variance.clone()) if training_mode else (y,)


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return F.group_norm(x, x.shape[1], epsilon, scale, bias)


@converts("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float
) -> Tensor:
    if scale.shape == [num_groups]:  # as in opset 18
        scale, bias = (dpt.repeat_interleave(v, x.shape[1] // num_groups) for v in (scale, bias))
    return F.group_norm(x, num_groups, epsilon, scale, bias)


@converts("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, *, axis: int, epsilon: float, context: Context
) -> tuple[Tensor, ...]:
    axes = list(range(one_axis(axis, x.ndim), x.ndim))
    shape = x.dims[axes[0] :]
    fits = is_bound(shape) and all(v is None or v.dims == shape for v in (scale, bias))
    if fits and not any(context.outputs[1:]):
        return (F.layer_norm(x, x.shape[axes[0] :], scale, bias, epsilon),)
    mean = widened(x).mean(axes, keepdim=True)
    factor = dpt.rsqrt(((x - mean) ** 2).mean(axes, keepdim=True) + epsilon)
    y = convert((x - mean) * factor, x.dtype) * scale
    return y if bias is None else y + bias, mean.astype("float32"), factor.astype("float32")


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> Tensor:
    shape = fixed(list(x.dims[one_axis(axis, x.ndim) :]), "the normalized sizes")
    if scale.shape == shape:
        return F.rms_norm(x, shape, scale, epsilon)
    return F.rms_norm(x, shape, None, epsilon) * scale


@converts("Dropout", folds=False)
def dropout(
    x: Tensor, ratio: Known = None, training: Known = None, *, seed: Any = None, context: Context
) -> tuple[Tensor, ...]:
    chance = 0.5 if ratio is None else one(ratio)
    if not (one(training) and context.training and chance):
        return (x, dpt.ones_like(x, "bool")) if context.wants(1) else (x,)
    if seed is not None:
        raise ValueError("its seed cannot be followed, since dpt has random numbers of its own")
    if not context.wants(1):
        return (F.dropout(x, chance),)
    factors = F.dropout(dpt.ones_like(x), chance)
    return x * factors, factors != 0


@converts(
    *("Attention", "RotaryEmbedding", "SwiGLU", "GeGLU", "MeanVarianceNormalization"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "AffineGrid", "CenterCropPad"),
    *("BlackmanWindow", "HammingWindow", "HannWindow", "DynamicQuantizeLinear"),
    folds=False,
)
def by_definition(*inputs: Raw, definition: Any, context: Context) -> tuple[Value, ...]:
    """Runs the graph that the `onnx` package has for the operator."""
    graph, constants = definition(tuple(None if x is None else _type_of(x) for x in inputs))
    return tuple(context.run_with(constants, graph, inputs))


def _type_of(x: Value) -> Input:
    return Input(x.dtype, tuple(n if isinstance(n, int) and n >= 0 else None for n in x.shape))
