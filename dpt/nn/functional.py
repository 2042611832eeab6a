"""Layers as functions."""

from dpt.nn._spatial_functions import *  # noqa: F403
from dpt.nn.attention import scaled_dot_product_attention
from dpt.nn.dropout import dropout
from dpt.nn.layer_norms import layer_norm, rms_norm
from dpt.nn.normalization import batch_norm, normalize
from dpt.ops.activations import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    softsign,
)
from dpt.ops.activations import silu as swish
from dpt.ops.binary_losses import binary_cross_entropy, binary_cross_entropy_with_logits
from dpt.ops.distances import cosine_similarity
from dpt.ops.embedding import embedding
from dpt.ops.functions import tanh
from dpt.ops.linalg import linear
from dpt.ops.losses import cross_entropy, l1_loss, label_smooth, mse_loss, one_hot, smooth_l1_loss
from dpt.ops.sequences import sequence_pool

__all__ = [
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "l1_loss",
    "label_smooth",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "mse_loss",
    "normalize",
    "one_hot",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sequence_pool",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "softsign",
    "swish",
    "tanh",
]
