"""Code that runs on dpt and on Paddle alike. Run it with Paddle installed to record the results.

Paddle's gradient of `gather` fails finite differences on any axis but the first, and its
`pos_weight` departs from its own documented formula, so neither is recorded.
"""

import json
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("paddle_transformers.json")
CLASSES = np.array([0, 2, 1, 2, 3])
SEEN = np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1], [0, 1, 1], [1, 0, 1]], bool)[:, None, None]


def numbers(*shape, seed=0):
    return np.sin(np.arange(np.prod(shape)) ** 2 + seed).reshape(shape)


def chances(*shape, seed=0):
    return numbers(*shape, seed=seed) / 2.1 + 0.5


def filled(layer):
    """By name, so that the names must be Paddle's too."""
    state = sorted(layer.state_dict().items())
    layer.set_state_dict(
        {name: numbers(*x.shape, seed=len(name) + i) for i, (name, x) in enumerate(state)}
    )
    return layer


def cases(fw):
    """Each is an input and a function of it."""
    nn, F, tensor = fw.nn, fw.nn.functional, fw.to_tensor
    sequences, scores, probabilities = numbers(5, 3, 4), numbers(5, 4) * 3, chances(5, 4)
    attention = filled(nn.MultiHeadAttention(4, 2))
    across = filled(nn.MultiHeadAttention(4, 2, kdim=3, vdim=2, need_weights=True, bias_attr=False))
    after = filled(nn.TransformerEncoderLayer(4, 2, 6, 0.0))
    before = nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", normalize_before=True)
    encoder = filled(nn.TransformerEncoder(before, 2, nn.LayerNorm(4)))

    def targets():
        return tensor(chances(5, 4, seed=1))

    def weights():
        return tensor(chances(4, seed=2))

    def cached(x):
        first, cache = encoder(x[:, :2], cache=encoder.gen_cache(x))
        second, cache = encoder(x[:, 2:], cache=cache)
        return first, second, cache[1].k

    def static_cache(x):
        return attention(x, cache=attention.gen_cache(x * 2, x + 1, attention.StaticCache))[0]

    def smoothed(label, **options):
        return scores, lambda x: F.cross_entropy(x, label(), label_smoothing=0.25, **options)

    return {
        "self-attention": (sequences, attention),
        "padding": (sequences, lambda x: attention(x, attn_mask=tensor(SEEN))),
        "integer mask": (sequences, lambda x: attention(x, attn_mask=tensor(SEEN.astype("int64")))),
        "added mask": (sequences, lambda x: attention(x, attn_mask=tensor(numbers(3, 3)))),
        "cross-attention": (sequences, lambda x: across(x, x[:, :2, :3], x[:, 1:, :2])),
        "static cache": (sequences, static_cache),
        "norm after": (sequences, after),
        "encoder": (sequences, lambda x: encoder(x, tensor(SEEN))),
        "cache": (sequences, cached),
        "gather": (sequences, lambda x: fw.gather(x, tensor([2, 0, 2]))),
        "gather column": (scores, lambda x: fw.gather(x, tensor([[4], [0]]))),
        "gather one": (scores, lambda x: fw.gather(x, tensor(3))),
        "take": (scores, lambda x: fw.take_along_axis(x, tensor(CLASSES[:, None]), 1)),
        "take stretched": (scores, lambda x: fw.take_along_axis(x, tensor([[3], [1], [3]]), 0)),
        "topk": (sequences, lambda x: fw.topk(x, 2)),
        "topk smallest": (sequences, lambda x: fw.topk(x, 2, 1, False)),
        "triangles": (sequences, lambda x: (fw.tril(x), fw.tril(x, -1), fw.triu(x, 2))),
        "bce": (probabilities, lambda x: F.binary_cross_entropy(x, targets())),
        "bce weighted": (probabilities, lambda x: nn.BCELoss(weights(), "none")(x, targets())),
        "bce certain": (
            np.array([0.0, 1, 0, 1]),
            lambda x: nn.BCELoss(None, "none")(x, tensor(np.array([0.0, 0, 1, 1]))),
        ),
        "logits": (scores * 20, lambda x: F.binary_cross_entropy_with_logits(x, targets())),
        "logits weighted": (scores, lambda x: nn.BCEWithLogitsLoss(weights(), "sum")(x, targets())),
        "label_smooth": (probabilities, lambda x: F.label_smooth(x, epsilon=0.25)),
        "prior": (probabilities, lambda x: F.label_smooth(x, weights().reshape([1, 4]), 0.25)),
        "smoothed": smoothed(lambda: tensor(CLASSES)),
        "smoothed each": smoothed(lambda: tensor(CLASSES), reduction="none"),
        "smoothed weighted": smoothed(lambda: tensor(CLASSES), weight=weights()),
        "smoothed soft": smoothed(lambda: tensor(np.eye(4)[CLASSES]), soft_label=True),
    }


def results(fw, function, x):
    """What it returns, and then the gradient of a weighted sum of the first of that."""
    x.stop_gradient = False
    returned = function(x)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    weights = fw.to_tensor(np.asarray(numbers(*outputs[0].shape, 1, seed=3)[..., 0]))
    (outputs[0] * weights).sum().backward()
    return [*outputs, x.grad]


if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    lines = [f'"source": "PaddlePaddle {paddle.__version__}, CPU, float64"']
    for name, (x, function) in cases(paddle).items():
        found = [
            y.numpy().round(11).tolist() for y in results(paddle, function, paddle.to_tensor(x))
        ]
        lines.append(f'"{name}": {json.dumps(found)}')
    RECORD.write_text("{" + ",\n".join(lines) + "}\n")
