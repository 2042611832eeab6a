"""Code that runs on dpt and on Paddle alike. To record Paddle's results, run with it installed:

python -m tests.nn.recurrent_cases

With padding and a first h that is not zero, Paddle's gradient of `weight_hh_l0_reverse` fails
finite differences, so that is not recorded.
"""

import json
from pathlib import Path

import numpy as np

from tests.nn.transformer_cases import numbers

RECORD = Path(__file__).with_name("paddle_recurrent.json")
LENGTHS = np.array([4, 1, 3])
LABELS = np.array([[1, 1, 3], [3, 9, 9], [2, 2, 1], [1, 3, 1]], "int32")  # the third cannot fit


def filled(layer):
    """By name, so that the names must be Paddle's too."""
    named = sorted(layer.named_parameters())
    for i, (name, parameter) in enumerate(named):
        if not parameter.stop_gradient:
            parameter.set_value(numbers(*parameter.shape, seed=len(name) + i))
    return layer


def cases(fw):
    """Each gives a layer, its input, and a function of the two."""
    nn, tensor, x = fw.nn, fw.to_tensor, numbers(3, 4, 2)

    def state(*leading, seed=1):
        return tensor(numbers(*leading, 3, 2, seed=seed))

    def ctc(**options):
        def call(loss, scores):
            lengths = tensor(np.array([5, 2, 3, 4])), tensor(np.array([3, 1, 3, 2]))
            return loss(scores, tensor(LABELS), *lengths, **options)

        return numbers(5, 4, 4) * 2, call

    def plain(layer, x):
        return layer(x)

    def padded(layer, x):
        return layer(x, sequence_length=tensor(LENGTHS))

    return {
        "simple cell": (nn.SimpleRNNCell(2, 2, "relu"), x[:, 0], lambda f, x: f(x, state())),
        "lstm cell": (nn.LSTMCell(2, 2), x[:, 0], lambda f, x: f(x, (state(), state(seed=2)))),
        "gru cell": (nn.GRUCell(2, 2, bias_hh_attr=False), x[:, 0], plain),
        "reversed": (nn.RNN(nn.GRUCell(2, 2), is_reverse=True), x, padded),
        "both ways": (
            nn.BiRNN(nn.SimpleRNNCell(2, 2), nn.LSTMCell(2, 2), time_major=True),
            x.swapaxes(0, 1),
            lambda f, x: f(x, (state(), (state(seed=2), state(seed=3))), tensor(LENGTHS)),
        ),
        "simple": (nn.SimpleRNN(2, 2, 2, activation="relu"), x, lambda f, x: f(x, state(2))),
        "lstm": (nn.LSTM(2, 2, 2, "bidirect"), x, lambda f, x: f(x, (state(4), state(4, seed=2)))),
        "padded lstm": (
            nn.LSTM(2, 2, 2, "bidirect"),
            x,
            lambda f, x: f(x, (state(4) * 0, state(4, seed=2)), tensor(LENGTHS)),
        ),
        "padded gru": (nn.GRU(2, 2, 2, "bidirectional", time_major=True), x.swapaxes(0, 1), padded),
        "ctc": (nn.CTCLoss(reduction="none"), *ctc()),
        "ctc mean": (nn.CTCLoss(), *ctc()),
        "ctc by times": (nn.CTCLoss(reduction="sum"), *ctc(norm_by_times=True)),
    }


def flat(nest):
    return [x for part in nest for x in flat(part)] if isinstance(nest, tuple | list) else [nest]


def results(fw, layer, x, call):
    """All that it returns, and the gradients of a weighted sum of that."""
    x.stop_gradient = False
    outputs = flat(call(layer, x))
    weights = [numbers(*y.shape, 1, seed=i + 3)[..., 0] for i, y in enumerate(outputs)]
    loss = sum((y * fw.to_tensor(np.array(w))).sum() for y, w in zip(outputs, weights, strict=True))
    trained = [p for _, p in sorted(layer.named_parameters()) if not p.stop_gradient]
    layer.clear_gradients()
    loss.backward()
    return [*outputs, *(y.grad.clone() for y in (x, *trained))]


if __name__ == "__main__":
    import paddle

    paddle.set_default_dtype("float64")
    lines = [f'"source": "PaddlePaddle {paddle.__version__}, CPU, float64"']
    for name, (layer, x, call) in cases(paddle).items():
        found = results(paddle, filled(layer), paddle.to_tensor(x), call)
        values = np.concatenate([y.numpy().ravel() for y in found]).round(9).tolist()
        entry = {"keys": [*layer.state_dict()], "shapes": [y.shape for y in found]}
        lines.append(f'"{name}": {json.dumps(entry | {"values": values})}')
    RECORD.write_text("{" + ",\n".join(lines) + "}\n")
