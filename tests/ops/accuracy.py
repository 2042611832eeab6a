"""Reductions, norms and losses on inputs that strain float32.

The truth is the same function in float64, which other tests hold to NumPy and to Paddle.
"""

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.ops.sequences import POOL
from dpt.tensor.dispatch import apply

LONG = 60_000
"""Taken in turn, so many terms of 0.1 are off by 6e-4."""
KINDS = {
    "constant": lambda noise: np.full_like(noise, 0.1),
    "varied": lambda noise: noise,
    "offset": lambda noise: 1000.1 + noise,
    "large constant": lambda noise: np.full_like(noise, 12345.678),
    "huge": lambda noise: 1e25 * noise,
    "tiny": lambda noise: 1e-25 * noise,
}
MODERATE = ["constant", "varied"]
"""For functions whose true results leave float32's range, or that magnify a score's rounding."""


def zeros(x, *shape):
    return dpt.zeros(shape, x.dtype)


def tenths(x, *shape):
    return zeros(x, *shape) + 0.125 + 2**-24


def labels(x, axis=1):
    return dpt.zeros([n for a, n in enumerate(x.shape) if a != axis], "int64")


def batch_norm(x, data_format):
    statistics = (zeros(x, x.shape[1 if data_format == "NCL" else -1]) for _ in range(2))
    return F.batch_norm(x, *statistics, use_global_stats=False, data_format=data_format)


def clipped(x):
    return nn.ClipGradByGlobalNorm(1.0)([(x, x)])[0][1]


def filter_gradient(x, outputs, groups=1, every=1):
    """Of a convolution whose own gradient is 0.1 at every so many columns."""
    with dpt.enable_grad():
        w = zeros(x, outputs, x.shape[3] // groups, 3, 3)
        w.stop_gradient = False
        y = F.conv2d(x, w, padding=1, groups=groups, data_format="NHWC")
    is_used = (dpt.arange(y.shape[2]) % every == 0).unsqueeze(1)
    return dpt.grad(y, w, tenths(x, *y.shape) * is_used)[0]


def weight_gradient(function, x, *shape):
    with dpt.enable_grad():
        w = tenths(x, *shape)
        w.stop_gradient = False
        y = function(w)
    return dpt.grad(y, w, x)[0]


def attend(x, queries, keys):
    q, k = x[:, :queries], x[:, :keys]
    return F.scaled_dot_product_attention(q.detach(), k, k)


ROWS, COLUMNS, CUBE = (LONG, 3), (3, LONG), (100, 3, LONG // 100)
ALONG = {"0": (ROWS, 0), "1": (COLUMNS, 1), "0 and 2": (CUBE, (0, 2)), "all": (ROWS, None)}
REDUCTIONS = {
    "sum": (dpt.sum, KINDS),
    "mean": (dpt.mean, KINDS),
    "var": (dpt.var, [*MODERATE, "offset", "large constant"]),
    "std": (dpt.std, KINDS),
    "logsumexp": (dpt.logsumexp, MODERATE),
    **{f"{p}-norm": (lambda x, axis, p=p: x.norm(p, axis), KINDS) for p in (0.5, 1, 2, 40)},
}
ON_ONE_AXIS = {
    "cumsum": (dpt.cumsum, KINDS),
    "softmax": (F.softmax, KINDS),
    "log_softmax": (F.log_softmax, KINDS),
    "normalize": (lambda x, axis: F.normalize(x, 2, axis, 1e-30), KINDS),
    "cosine": (
        lambda x, axis: F.cosine_similarity(
            x, x * (dpt.arange(x.size) % 2).reshape(x.shape), axis, 1e-60
        ),
        KINDS,
    ),
}
MORE_AXES = {"sum": ALONG, "std": ALONG, "cumsum": ["1"], "softmax": ["1"]}
"""The others are made of these, and are tried over axis 0, where NumPy adds in turn."""
LOSSES = {
    "mse": (lambda x: F.mse_loss(x, dpt.zeros_like(x)), MODERATE),
    "l1": (lambda x: F.l1_loss(x, dpt.zeros_like(x)), KINDS),
    "smooth_l1": (lambda x: F.smooth_l1_loss(x, dpt.zeros_like(x)), [*MODERATE, "huge"]),
    "cross_entropy": (lambda x: F.cross_entropy(x, labels(x)), KINDS),
    "smoothed": (lambda x: F.cross_entropy(x, labels(x), label_smoothing=0.1), KINDS),
    "nll": (lambda x: F.nll_loss(x, labels(x), tenths(x, x.shape[1])), KINDS),
    "kl_div": (lambda x: F.kl_div(x, tenths(x, *x.shape)), KINDS),
    "bce": (lambda x: F.binary_cross_entropy(x, dpt.ones_like(x)), MODERATE),
    "logits": (lambda x: F.binary_cross_entropy_with_logits(x, dpt.zeros_like(x)), KINDS),
}
CASES = {
    **{
        f"{name} over {where}": (lambda x, f=f, axis=axis: f(x, axis), shape, kinds)
        for name, (f, kinds) in (REDUCTIONS | ON_ONE_AXIS).items()
        for where, (shape, axis) in ALONG.items()
        if where in MORE_AXES.get(name, ()) or axis == 0
    },
    **{name: (f, ROWS, kinds) for name, (f, kinds) in LOSSES.items()},
    "many classes": (lambda x: F.cross_entropy(x, labels(x)), COLUMNS, KINDS),
    "batch_norm": (lambda x: batch_norm(x, "NCL"), CUBE, KINDS),
    "batch_norm, channels last": (lambda x: batch_norm(x, "NLC"), (100, 600, 3), KINDS),
    "group_norm": (lambda x: F.group_norm(x, 2, data_format="NLC"), (3, LONG // 4, 4), KINDS),
    "layer_norm": (lambda x: F.layer_norm(x, 100), (7, 100), KINDS),
    "long layer_norm": (lambda x: F.layer_norm(x, LONG), COLUMNS, KINDS),
    "rms_norm": (lambda x: F.rms_norm(x, 100, epsilon=0), (7, 100), KINDS),
    "long rms_norm": (lambda x: F.rms_norm(x, LONG), COLUMNS, KINDS),
    "dot": (lambda x: dpt.dot(x, x), COLUMNS, MODERATE),
    "product": (lambda x: x.T @ x, (LONG, 16), MODERATE),
    "product with a vector": (lambda x: x[:, 0] @ x, ROWS, MODERATE),
    "segments": (lambda x: apply(POOL, x, dpt.to_tensor([5, 0, LONG - 5])), ROWS, KINDS),
    "average pool": (lambda x: F.avg_pool2d(x, 60, 30, 10), (3, 2, 70, 70), MODERATE),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 1, "NHWC"), (3, 200, 200, 2), KINDS),
    "attention, many keys": (lambda x: attend(x, 2, LONG), (1, LONG, 1, 4), MODERATE),
    "attention, many queries": (lambda x: attend(x, LONG, 3), (1, LONG, 1, 4), MODERATE),
}
# These have no gradient of their own to compare.
GRADIENTS = {
    "clip": (clipped, ROWS, KINDS),
    "bias": (lambda x: weight_gradient(lambda w: x + w, x, 3), ROWS, KINDS),
    "layer_norm's bias": (
        lambda x: weight_gradient(lambda w: F.layer_norm(x, 3, w, w), x, 3),
        ROWS,
        MODERATE,
    ),
    **{
        f"table of {rows} x {width}": (
            lambda x, shape=(rows, width): weight_gradient(
                lambda w: F.embedding(labels(x), w), x, *shape
            ),
            (LONG // 3, width),
            MODERATE,
        )
        for rows, width in [(2, 3), (2, 70), (LONG, 3)]
    },
    "take_along_axis": (
        lambda x: weight_gradient(lambda w: w.take_along_axis(x.astype("int64"), 0), x, 2, 3),
        ROWS,
        MODERATE,
    ),
    "plain filters": (lambda x: filter_gradient(x, 2), (3, 300, 300, 1), MODERATE),
    "depthwise filters": (lambda x: filter_gradient(x, 2, 2), (3, 150, 150, 2), MODERATE),
    "Winograd filters": (lambda x: filter_gradient(x, 16), (3, 200, 200, 16), MODERATE),
    "sparse filters": (lambda x: filter_gradient(x, 8, every=4), (3, 150, 150, 16), MODERATE),
}


def draw(shape, kind):
    noise = np.random.default_rng(0).uniform(0.05, 0.95, shape)
    return KINDS[kind](noise).astype("float32")


def with_gradient(function):
    """The result, and the gradient of a sum of it that has uneven weights."""

    @dpt.enable_grad()
    def run(x):
        x = x.detach()
        x.stop_gradient = False
        y = function(x)
        weights = (dpt.arange(y.size) % 7 + 1).astype("float32").reshape(y.shape) * 0.1
        return [y, *dpt.grad(y, x, weights.astype(y.dtype))]

    return run


def error_of(found, truth):
    """Relative to the largest true element. Only zeros will do for a truth of zeros."""
    found, truth = np.asarray(found), np.asarray(truth)
    assert (found.dtype, found.shape) == (np.float32, truth.shape)
    return np.abs(found - truth).max() / max(np.abs(truth).max(), 1e-37)
