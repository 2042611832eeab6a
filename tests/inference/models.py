"""Models that between them use most kinds of op, each with a way to make inputs of any size."""

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.static import InputSpec


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.last = nn.Linear(6, 5), nn.BatchNorm1D(5), nn.Linear(5, 3)
        self.dropout = nn.Dropout(0.25, mode="downscale_in_infer")
        self.norm._mean.set_value(np.linspace(-1, 1, 5))
        self.norm._variance.set_value(np.linspace(0.5, 2, 5))

    def forward(self, image):
        hidden = F.relu(self.norm(self.hidden(image.reshape([image.shape[0], -1]))))
        scores = self.last(self.dropout(hidden))
        return {"probabilities": F.softmax(scores), "label": scores.argmax(1)}

    spec = (InputSpec([None, 2, 3]),)

    @staticmethod
    def inputs(rows):
        return [np.random.default_rng(rows).normal(size=(rows, 2, 3)).astype("float32")]


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 4), nn.Embedding(32, 4)
        self.norm, self.project = nn.LayerNorm(4), nn.Linear(4, 12)

    def forward(self, ids):
        place = dpt.arange(ids.shape[1])
        x = self.words(ids) + self.places(place)
        q, k, v = self.project(self.norm(x)).split(3, -1)
        scores = dpt.where(place[:, None] >= place, q @ k.transpose([0, 2, 1]), -np.inf)
        x = x + F.gelu(F.softmax(scores) @ v)
        return x[:, -1] @ self.words.weight.T, dpt.concat([x[:, ::-2], x[:, 1:]], 1)

    spec = (InputSpec([None, None], "int64"),)

    @staticmethod
    def inputs(rows):
        return [np.random.default_rng(rows).integers(0, 11, (rows, rows % 5 + 2))]


class BagOfWords(nn.Layer):
    def __init__(self, pools=("sum", "average", "last")):
        super().__init__()
        self.words, self.last = nn.Embedding(11, 4), nn.Linear(4 * len(pools) + 2, 2)
        self.pools = pools

    def forward(self, text, extra):
        pooled = [F.sequence_pool(self.words(text), kind) for kind in self.pools]
        return self.last(dpt.tanh(dpt.concat([*pooled, extra], 1)))

    spec = (InputSpec([None], "int64", lod_level=1), InputSpec([None, 2]))

    @staticmethod
    def inputs(rows):
        random = np.random.default_rng(rows)
        texts = [random.integers(0, 11, (3 + 2 * row) % 5) for row in range(rows)]
        return [texts, random.normal(size=(rows, 2)).astype("float32")]


MODELS = [Classifier, Attention, BagOfWords]


def eager_outputs(layer, inputs):
    returned = layer.eval()(*map(dpt.tensor.dispatch.as_tensor, inputs))
    return [x.numpy() for x in dpt.runtime.nesting.leaves(returned).values()]


def predictor_of(prefix):
    return dpt.inference.create_predictor(dpt.inference.Config(prefix))


def assert_match(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
