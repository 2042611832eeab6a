"""Layers as functions."""

from dpt.nn.attention import scaled_dot_product_attention
from dpt.nn.bilinear import bilinear
from dpt.nn.convolution import conv1d, conv2d, conv3d
from dpt.nn.dropout import dropout
from dpt.nn.interpolation import interpolate, upsample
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
from dpt.nn.rrelu import rrelu
from dpt.nn.transposed_convolution import conv1d_transpose, conv2d_transpose, conv3d_transpose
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
from dpt.ops.gating import glu, gumbel_softmax, maxout
from dpt.ops.likelihood_losses import (
    dice_loss,
    gaussian_nll_loss,
    log_loss,
    poisson_nll_loss,
    sigmoid_focal_loss,
    softmax_with_cross_entropy,
    square_error_cost,
)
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
from dpt.ops.margin_losses import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_label_soft_margin_loss,
    multi_margin_loss,
    pairwise_distance,
    soft_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from dpt.ops.sequences import sequence_pool
from dpt.ops.shrinking import celu, hardshrink, softshrink, tanhshrink, thresholded_relu

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "dice_loss",
    "dropout",
    "elu",
    "embedding",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "group_norm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hinge_embedding_loss",
    "interpolate",
    "kl_div",
    "l1_loss",
    "label_smooth",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_loss",
    "log_sigmoid",
    "log_softmax",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "maxout",
    "mish",
    "mse_loss",
    "multi_label_soft_margin_loss",
    "multi_margin_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pairwise_distance",
    "poisson_nll_loss",
    "relu",
    "relu6",
    "rms_norm",
    "rrelu",
    "scaled_dot_product_attention",
    "selu",
    "sequence_pool",
    "sigmoid",
    "sigmoid_focal_loss",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmax_with_cross_entropy",
    "softplus",
    "softshrink",
    "softsign",
    "square_error_cost",
    "swish",
    "tanh",
    "tanhshrink",
    "thresholded_relu",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "upsample",
]
