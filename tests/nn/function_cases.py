"""Losses, activations and decoders that run on dpt and on Paddle alike.

To record: `python -m tests.nn.function_cases`, with Paddle installed.
"""

import json
from pathlib import Path

import numpy as np

from tests.nn.transformer_cases import CLASSES, SEEN, chances, filled, numbers, results

RECORD = Path(__file__).with_name("paddle_functions.json")
SCORES = numbers(5, 4, seed=1) * 3


def cases(fw):
    """Each is a function of scores of shape [rows, 4], of which it may be given the first few."""
    nn, F = fw.nn, fw.nn.functional

    def rows(x, array):
        return fw.to_tensor(array[: x.shape[0]])

    def signs(x):
        return rows(x, np.sign(numbers(5, 4, seed=2)))

    def targets(x):
        return rows(x, chances(5, 4, seed=3))

    def triplet(x):
        return x, x * targets(x), x * signs(x) / 2

    def sequences(x):
        return x.unsqueeze(1) * fw.to_tensor(numbers(3, 4, seed=4))

    def squared(a, b):
        return ((a - b) ** 2).mean(-1)

    weights, bilinear = fw.to_tensor(chances(4, seed=2)), filled(nn.Bilinear(4, 3, 2))
    after = filled(nn.TransformerDecoderLayer(4, 2, 6, 0.0, bias_attr=[False, None, None]))
    whole = filled(nn.Transformer(4, 2, 1, 2, 6, 0.0, "gelu", normalize_before=True))

    def translated(x):
        seen, causal = rows(x, SEEN), whole.generate_square_subsequent_mask(2)
        return whole(sequences(x), sequences(x)[:, 1:] + 1, seen, causal, seen)

    def cached(x):
        memory, decoder = sequences(x), whole.decoder
        _, cache = decoder(memory[:, :1], memory, cache=decoder.gen_cache(memory))
        token, cache = decoder(memory[:, 1:2], memory, cache=cache)
        return token, cache[1][0].k, cache[0][1].v

    return {
        "celu": nn.CELU(0.5),
        "hardshrink": nn.Hardshrink(1.0),
        "softshrink": nn.Softshrink(),
        "tanhshrink": nn.Tanhshrink(),
        "thresholded_relu": nn.ThresholdedReLU(),
        "rrelu": lambda x: F.rrelu(x, training=False),
        "glu": nn.GLU(),
        "maxout": lambda x: nn.Maxout(2)(x.reshape([0, 4, 1, 1])),
        "softmax2d": lambda x: nn.Softmax2D()(x.reshape([0, 2, 1, 2])),
        "unflatten": nn.Unflatten(-1, [-1, 2]),
        "cosine": lambda x: nn.CosineSimilarity()(x, targets(x)),
        "distance": lambda x: nn.PairwiseDistance(3, 0.25, True)(x, targets(x)),
        "bilinear": lambda x: bilinear(x, x[:, 1:] + 1),
        "ranking": lambda x: nn.MarginRankingLoss(0.5)(x, targets(x), signs(x)),
        "hinge": lambda x: nn.HingeEmbeddingLoss(0.5, "none")(x, signs(x)),
        "soft margin": lambda x: nn.SoftMarginLoss("sum")(x, signs(x)),
        "multi-label": lambda x: nn.MultiLabelSoftMarginLoss(weights, "none")(x, targets(x)),
        "multi margin": lambda x: nn.MultiMarginLoss(2, 0.5)(x, rows(x, CLASSES)),
        "multi margin weighted": lambda x: nn.MultiMarginLoss(weight=weights)(x, rows(x, CLASSES)),
        "cosine embedding": lambda x: nn.CosineEmbeddingLoss(-0.25)(x, targets(x), signs(x)[:, 0]),
        "triplet": lambda x: nn.TripletMarginLoss(2.0)(*triplet(x)),
        "triplet swapped": lambda x: nn.TripletMarginLoss(2.0, 1, 0.25, True, "none")(*triplet(x)),
        "own distance": lambda x: F.triplet_margin_with_distance_loss(
            *triplet(x), squared, 2, True
        ),
        "default distance": lambda x: nn.TripletMarginWithDistanceLoss()(*triplet(x)),
        "focal": lambda x: F.sigmoid_focal_loss(x, targets(x)),
        "focal options": lambda x: F.sigmoid_focal_loss(
            x, (signs(x) + 1) / 2, weights[:1], 0.75, 0.5, "mean"
        ),
        "with softmax": lambda x: F.softmax_with_cross_entropy(
            x, rows(x, CLASSES[:, None]), ignore_index=2, return_softmax=True
        )[0],
        "dice": lambda x: F.dice_loss(F.softmax(x), rows(x, CLASSES[:, None]), 0.25),
        "square error": lambda x: F.square_error_cost(x, targets(x)),
        "poisson": lambda x: nn.PoissonNLLLoss()(x, targets(x) * 4),
        "poisson full": lambda x: nn.PoissonNLLLoss(False, True, 0.25)(x * x, targets(x) * 4),
        "gaussian": lambda x: nn.GaussianNLLLoss(True, 0.25)(x, signs(x), targets(x)),
        "gaussian by row": lambda x: F.gaussian_nll_loss(x, signs(x), targets(x)[:, 0]),
        "decoder layer": lambda x: after(sequences(x)[:, :2], sequences(x) + 1),
        "transformer": translated,
        "decoder cache": cached,
    }


if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    lines = [f'"source": "PaddlePaddle {paddle.__version__}, CPU, float64"']
    for name, function in cases(paddle).items():
        found = results(paddle, function, paddle.to_tensor(SCORES))
        lines.append(f'"{name}": {json.dumps([y.numpy().round(9).tolist() for y in found])}')
    RECORD.write_text("{" + ",\n".join(lines) + "}\n")
