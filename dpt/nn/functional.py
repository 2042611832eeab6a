"""Layers as functions."""

from dpt.nn.attention import scaled_dot_product_attention
from dpt.nn.convolution import conv1d, conv2d
from dpt.nn.dropout import dropout
from dpt.nn.layer_norms import layer_norm, rms_norm
from dpt.nn.normalization import batch_norm, group_norm, normalize
from dpt.nn.padding import pad
from dpt.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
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
from dpt.ops.losses import (
    cross_entropy,
    kl_div,
    l1_loss,
    label_smooth,
    mse_loss,
    nll_loss,
    one_hot,
    smooth_l1_loss,
)
from dpt.ops.sequences import sequence_pool

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "kl_div",
    "l1_loss",
    "label_smooth",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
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
