"""The cases of ops.py. Each is an expression, with a second spelling where PyTorch's differs.

`m` is dpt or torch, `F` its functions for layers, and the other names are those of `INPUTS`.
"""

import numpy as np

RANDOM, N = np.random.default_rng(0), 1024


def normal(*shape, dtype="float32"):
    return lambda: RANDOM.standard_normal(shape, dtype)


def uniform(low, high, *shape):
    return lambda: RANDOM.uniform(low, high, shape).astype("float32")


def integers(high, *shape):
    return lambda: RANDOM.integers(0, high, shape)


INPUTS = {
    "x": normal(N, N),
    "y": normal(N, N),
    "row": normal(N),
    "bias": normal(N),
    "column": normal(N, 1),
    "flat": normal(N * N),
    "doubles": normal(N, N, dtype="float64"),
    "positive": uniform(1, 9, N, N),
    "unit": uniform(0.01, 0.99, N, N),
    "near_one": uniform(0.99, 1.01, N, N),
    "short": normal(N * N // 4, 4),
    "tens": normal(N * 100, 10),
    "wide": normal(32, 32_000),
    "cube": normal(64, 128, 128),
    "small_matrices": normal(4096, 16, 16),
    "matrix": normal(128, 128),
    "heads": normal(16, 128, 8, 64),
    "images": normal(16, 64, 32, 32),
    "channels": normal(64),
    "filters": normal(64, 64, 3, 3),
    "depthwise": normal(64, 1, 3, 3),
    "patches": normal(16, 64, 1024),
    "grid": uniform(-1, 1, 16, 32, 32, 2),
    "table": normal(8192, 128),
    "bounds": lambda: np.sort(normal(N)()),
    "mask": lambda: RANDOM.random((N, N)) < 0.5,
    "other_mask": lambda: RANDOM.random((N, N)) < 0.5,
    "row_mask": lambda: RANDOM.random(N) < 0.5,
    "numbers": integers(10_000, N, N),
    "index": integers(N, N, N),
    "labels": integers(N, N),
    "digits": integers(10, N * 100),
    "ids": integers(8192, 8192),
    "places": integers(N * N, N * N // 4),
    "order": lambda: RANDOM.permutation(N),
}

_UNARY = "exp expm1 sin cos tan sinh cosh tanh asinh atan erf abs neg sign floor ceil round trunc"
_OF_POSITIVES = "log log2 log10 log1p sqrt rsqrt acosh"
_ACTIVATIONS = """relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh
    hardsigmoid hardswish sigmoid tanhshrink softshrink hardshrink glu"""
_LINES = [("x", 0), ("x", 1), ("flat", 0), ("short", 0), ("short", 1), ("cube", 1), ("x.T", 1)]

_CASES = [
    # Elementwise
    *(f"m.{name}(x)" for name in _UNARY.split()),
    *(f"m.{name}(positive)" for name in _OF_POSITIVES.split()),
    *(f"m.{name}(unit)" for name in ["asin", "acos", "atanh", "logit"]),
    *(f"m.{name}(doubles)" for name in ["exp", "tanh", "sin", "erf"]),
    "m.log(doubles * doubles)",
    *(f"m.{name}(x, y)" for name in ["maximum", "minimum", "atan2", "hypot", "logaddexp"]),
    *(f"x {operator} y" for operator in ["+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">="]),
    *(f"positive ** {power}" for power in ("2", "0.5", "-0.5", "-1", "1.7", "x")),
    *(f"mask {operator} other_mask" for operator in "&|^"),
    *(f"numbers {rest}" for rest in ("+ index", "// 7", "% 7", "& index", "** 4")),
    "1.7 ** x",
    "x % positive",
    "x // positive",
    "m.where(mask, x, y)",
    "m.clip(x, -1, 1)",
    "m.tril(x)",
    "x.clone()",
    ("x.astype('float64')", "x.double()"),
    ("x.astype('int64')", "x.long()"),
    ("x.astype('float16')", "x.half()"),
    ("x.astype('bfloat16')", "x.bfloat16()"),
    # Activations
    *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
    ("F.log_sigmoid(x)", "F.logsigmoid(x)"),
    ("F.gelu(x, True)", "F.gelu(x, approximate='tanh')"),
    "F.prelu(images, channels)",
    # Layouts
    "x + row",
    "x * column",
    "x + y.T",
    "x.T * y.T",
    "x.T",
    "x[::2, ::2] * 2",
    "x[:, 1:] - x[:, :-1]",
    "short * short[:, :1]",
    "short + row[:4]",
    "short.T",
    "short[:, :3] * 2",
    ("images.transpose([0, 2, 3, 1])", "images.permute(0, 2, 3, 1)"),
    ("heads.transpose([0, 2, 1, 3])", "heads.permute(0, 2, 1, 3)"),
    "m.flip(x, [1])",
    "m.roll(x, 3, 1)",
    "m.tile(cube[0], [8, 8])",
    "m.repeat_interleave(x, 2, 1)",
    "m.concat([x, y], 0)",
    "m.concat([x, y], 1)",
    "m.concat([short, short], 1)",
    "m.stack([x, y], 2)",
    "F.pad(images, [1, 1, 1, 1])",
    "F.pad(images, [1, 1, 1, 1], 'reflect')",
    "F.pixel_shuffle(images, 2)",
    # Along an axis
    *(f"m.{name}({x}, {axis})" for name in ("sum", "argmax", "cumsum") for x, axis in _LINES),
    *((f"m.max({x}, {axis})", f"m.amax({x}, {axis})") for x, axis in _LINES),
    *(f"m.{name}(x, {axis})" for name in ["mean", "var", "logsumexp", "argmin"] for axis in (0, 1)),
    ("m.min(x, 1)", "m.amin(x, 1)"),
    "m.sum(tens, 1)",
    "m.argmax(tens, 1)",
    "m.sum(images, (0, 2, 3))",
    "m.mean(images, (2, 3))",
    "m.norm(x, 2, 1)",
    "m.any(mask, 1)",
    "m.sum(mask, 1)",
    "m.cumsum(numbers, 1)",
    *(f"m.{name}(near_one, {axis})" for name in ("prod", "cumprod") for axis in (0, 1)),
    *(
        f"F.softmax({x}, {axis})"
        for x, axis in [*_LINES[:2], *_LINES[4:6], ("tens", 1), ("wide", 1)]
    ),
    *(f"F.log_softmax({x}, 1)" for x in ("x", "tens", "wide")),
    # Sorting
    *(f"m.topk({x}, {k}, {axis})[0]" for x, k, axis in [("x", 5, 1), ("x", 5, 0), ("x", 256, 1)]),
    *(f"m.topk({x}, {k})[0]" for x, k in [("wide", 50), ("tens", 2), ("flat", 1000)]),
    *((f"m.sort({x}, {axis})", f"m.sort({x}, {axis})[0]") for x, axis in _LINES[:3] + _LINES[4:5]),
    ("m.argsort(numbers, 1)", "m.argsort(numbers, dim=1, stable=True)"),
    "m.kthvalue(x, 300, 1)[0]",
    ("m.median(x[:, 1:], 1)", "m.median(x[:, 1:], 1)[0]"),
    "m.searchsorted(bounds, x)",
    # Indexing
    "table[ids]",
    "flat[places]",
    "x[:, labels]",
    "x[labels, order]",
    "F.embedding(ids, table)",
    *((f"m.take_along_axis(x, index, {axis})", f"m.gather(x, {axis}, index)") for axis in (0, 1)),
    ("m.put_along_axis(x, index, y, 1)", "m.scatter(x, 1, index, y)"),
    *(
        (
            f"m.put_along_axis(x, index, y, 1, '{own}')",
            f"m.scatter_reduce(x, 1, index, y, '{peer}')",
        )
        for own, peer in [("add", "sum"), ("amax", "amax"), ("mul", "prod")]
    ),
    ("m.index_add(x, labels, 0, y)", "m.index_add(x, 0, labels, y)"),
    ("m.scatter(x, order, y)", "m.index_copy(x, 0, order, y)"),
    "x[row_mask].sum(0)",
    "x[mask].sum()",
    "F.one_hot(labels, 1024)",
    # Randomness
    "m.rand([1024, 1024])",
    "m.randn([1024, 1024])",
    "m.randint(0, 10, [1024, 1024])",
    "F.dropout(x, 0.1)",
    # Losses
    "F.cross_entropy(x, labels)",
    "F.cross_entropy(tens, digits)",
    "F.cross_entropy(x, labels, label_smoothing=0.1)",
    "F.nll_loss(x, labels)",
    *(f"F.{name}_loss(x, y)" for name in ("mse", "l1", "smooth_l1")),
    "F.binary_cross_entropy(unit, 1 - unit)",
    "F.binary_cross_entropy_with_logits(x, unit)",
    "F.kl_div(x, unit, reduction='sum')",
    "F.cosine_similarity(x, y)",
    # Norms
    "F.layer_norm(x, [1024], row, bias)",
    "F.layer_norm(tens, [10], row[:10], bias[:10])",
    "F.rms_norm(x, [1024], row)",
    "F.group_norm(images, 8, weight=channels)",
    "F.batch_norm(images, m.zeros([64]), m.ones([64]), channels, training=True)",
    "F.normalize(x)",
    # Products
    "x[:256] @ y",
    "x[:256] @ y.T",
    "x[:, ::4].T @ y",
    "x @ row",
    "row @ x",
    "short @ matrix[:4, :4]",
    "cube @ cube",
    "cube @ matrix",
    "small_matrices @ small_matrices",
    "doubles[:128] @ doubles",
    ("F.linear(cube, matrix, row[:128])", "F.linear(cube, matrix.T, row[:128])"),
    "m.einsum('bqhd,bkhd->bhqk', heads, heads)",
    "(x[:128] @ y + row) @ y",
    "m.outer(row, bias)",
    "m.linalg.svd(matrix, False)[1]",
    *(
        (
            f"F.scaled_dot_product_attention(heads, heads, heads, {option})",
            f"F.scaled_dot_product_attention(*[heads.transpose(1, 2)] * 3, {option})"
            ".transpose(1, 2)",
        )
        for option in ("is_causal=True", "dropout_p=0.1")
    ),
    # Images
    "F.conv2d(images, filters, padding=1)",
    "F.conv2d(images, depthwise, padding=1, groups=64)",
    ("F.conv2d_transpose(images[:4], filters)", "F.conv_transpose2d(images[:4], filters)"),
    "F.max_pool2d(images, 2)",
    "F.avg_pool2d(images, 2)",
    "F.adaptive_avg_pool2d(images, 7)",
    *(f"F.interpolate(images, scale_factor=2, mode='{x}')" for x in ("nearest", "bilinear")),
    "F.grid_sample(images, grid, align_corners=True)",
    "F.unfold(images[:4], 3)",
    "F.fold(patches, [33, 33], 2)",
]
CASES = dict(case if isinstance(case, tuple) else (case, case) for case in _CASES)
RANDOM_CASES = ("rand", "dropout")
"""Those that have one of these words give other numbers than PyTorch's."""

ELSEWHERE = {
    "recurrent.py": "scan",
    "compare.py": "bag unbag distinct rank put_rows add_product mixed_matmul",
    "varying_text.py": "ragged_attention ragged_attention_gradient",
    "nothing, since they handle only sizes and ids": "size measure locate blank_note",
    "nothing": "concat_along pool_max terms tile",
}
"""The ops that have no case here, by what times them."""
