"""Steps whose inputs vary in size, for test_resizing.py and its jobs."""

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from tests import plans

WORDS, WIDTH, HEADS = 50, 24, 3


class Encoder(nn.Layer):
    """On dpt's layers, with a padding mask and dropout."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, dropout=0.1)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, ids):
        x = self.words(ids) + self.positions(dpt.arange(ids.shape[1]))
        x = self.block(x, (ids > 0).unsqueeze([1, 2]))
        return F.cross_entropy(self.head(x[:, 0] + x.mean(1)), ids[:, -1] % 2)


class Decoder(nn.Layer):
    """With attention written out, and its sizes worked out in Python."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.positions = self.create_parameter([1, 64, WIDTH])
        self.register_buffer("seen", dpt.tril(dpt.ones([1, 1, 64, 64])))

    def forward(self, ids):
        rows, length = ids[:, :-1].shape
        assert isinstance(length, int) and length <= 64, f"{length} is too long"
        x = self.words(ids[:, :-1]) + self.positions[:, :length]
        parts = self.mix(x).split(3, axis=-1)
        q, k, v = (p.reshape([rows, length, HEADS, -1]).transpose([0, 2, 1, 3]) for p in parts)
        scores = dpt.matmul(q, k, transpose_y=True) * k.shape[-1] ** -0.5
        scores = dpt.where(self.seen[:, :, :length, :length] == 0, -1e9, scores)
        x = (F.dropout(F.softmax(scores), 0.1) @ v).transpose([0, 2, 1, 3]).reshape(x.shape)
        logits = dpt.matmul(x, self.words.weight, transpose_y=True).reshape([rows * length, -1])
        return F.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum") / (rows * length)


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(WORDS, WIDTH), nn.LSTM(WIDTH, WIDTH)

    def forward(self, ids):
        x, _ = self.lstm(self.words(ids))
        picked = x[dpt.arange(x.shape[0]), ids[:, 0] % x.shape[1]]
        return (x[:, 0] - x[:, -1] + picked).square().mean()


class Images(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2D(1, 6, 3, padding=1), nn.BatchNorm2D(6), nn.ReLU(), nn.MaxPool2D(2)),
            *(nn.Conv2D(6, 6, 3, stride=2), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(6, 2)),
        )

    def forward(self, ids):
        images = (ids.unsqueeze([1, 2]) - ids.unsqueeze([1, 3])) / WORDS
        return F.cross_entropy(self.layers(images), ids[:, 0] % 2)


class Selecting(nn.Layer):
    """Sizes that vary meet sizes that only a run finds."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, ids):
        return self.head(self.words(ids)[ids > 9]).square().mean()


MODELS = {x.__name__: x for x in (Encoder, Decoder, Recurrent, Images, Selecting)}
SHAPES = [(8, 20), (8, 22), (8, 30), (8, 18), (7, 26), (8, 41), (8, 22), (5, 19), (1, 20), (8, 21)]


def train(name, is_fresh=lambda: False, shapes=SHAPES, as_batch=lambda ids: ids, **options):
    """What each call gave, with its step and plan, and how often the body and the passes ran.

    A call for which `is_fresh` has a function of its own, and so is traced for its sizes alone.
    """
    dpt.seed(0)
    model, runs, compilations, calls = MODELS[name](), [], set(), []
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = dpt.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)

    def body(ids):
        runs.append(None)
        (loss := model(ids)).backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    step, generator = dpt.data_parallel(body, **options), np.random.default_rng(0)
    for shape in shapes:
        function = dpt.data_parallel(body, **options) if is_fresh() else step
        loss = function(as_batch(generator.integers(0, WORDS, shape)))
        plan = plans.plan_of(function)
        compilations.add(plan.template or plan.program)
        work = [(x.type, [y.shape for y in x.outputs]) for x in plan.program]
        buckets = list(plan.memory.buckets.values()), plan.memory.common_bytes
        calls.append((loss.item(), plans.step_of(function).digest, work, buckets, plan.report))
    weights = [x.numpy().tobytes() for x in model.parameters()]
    return [*calls, weights], (len(runs), len(compilations))
