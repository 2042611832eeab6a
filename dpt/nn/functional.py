"""Layers as functions."""

from dpt.nn.attention import scaled_dot_product_attention
from dpt.nn.bilinear import bilinear
from dpt.nn.convolution import conv1d, conv2d, conv3d
from dpt.nn.ctc import ctc_loss
from dpt.nn.dropout import alpha_dropout, dropout, dropout2d, dropout3d
from dpt.nn.folding import fold, unfold
from dpt.nn.instance_norms import instance_norm, local_response_norm
from dpt.nn.interpolation import interpolate, upsample
from dpt.nn.layer_norms import layer_norm, rms_norm
from dpt.nn.normalization import batch_norm, group_norm, normalize
from dpt.nn.padding import pad, zeropad2d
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
from dpt.nn.prelu import prelu
from dpt.nn.rrelu import rrelu
from dpt.nn.shuffling import channel_shuffle, pixel_shuffle, pixel_unshuffle
from dpt.nn.transposed_convolution import conv1d_transpose, conv2d_transpose, conv3d_transpose
from dpt.nn.volume_pooling import adaptive_avg_pool3d, adaptive_max_pool3d, avg_pool3d, max_pool3d
from dpt.nn.warping import affine_grid, grid_sample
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
from dpt.ops.lengths import sequence_mask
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
from dpt.ops.padding import sequence_pad, sequence_positions, sequence_unpad
from dpt.ops.sequences import sequence_pool
from dpt.ops.shrinking import celu, hardshrink, softshrink, tanhshrink, thresholded_relu
from dpt.runtime.ragged_kernels import can_skip_padding

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "can_skip_padding",
    "celu",
    "channel_shuffle",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dice_loss",
    "dropout",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "fold",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hinge_embedding_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "label_smooth",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_loss",
    "log_sigmoid",
    "log_softmax",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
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
    "pixel_shuffle",
    "pixel_unshuffle",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rrelu",
    "scaled_dot_product_attention",
    "selu",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_positions",
    "sequence_unpad",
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
    "unfold",
    "upsample",
    "zeropad2d",
]
