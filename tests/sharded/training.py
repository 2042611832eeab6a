"""Small runs with the parts that sharded weights treat apart: tables, ties, norms and filters."""

import contextlib

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.static import BuildStrategy

SHARDED = BuildStrategy(shard_parameters=True)
OPTIMIZERS = {
    "lazy adam": lambda x: dpt.optimizer.Adam(
        0.01, parameters=x, lazy_mode=True, grad_clip=nn.ClipGradByGlobalNorm(0.1)
    ),
    "adamw": lambda x: dpt.optimizer.AdamW(0.01, parameters=x),
    "lamb": lambda x: dpt.optimizer.Lamb(0.01, parameters=x),
}


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(23, 6, padding_idx=0, sparse=True)
        self.words = nn.Embedding(11, 6)
        self.filters = nn.Conv2D(1, 2, 3)
        self.frozen = nn.Linear(8, 6, dpt.ParamAttr(trainable=False))
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, items, words, images):
        x = self.items(items).sum(1) + self.words(words)
        x = x + self.frozen(self.filters(images).flatten(1))
        x = self.second(F.dropout(F.tanh(self.first(x)), 0.2))
        return dpt.matmul(x, self.words.weight, transpose_y=True)


class Run:
    def __init__(self, strategy=None, optimizer="lazy adam"):
        dpt.seed(1)
        with dpt.LazyGuard() if strategy else contextlib.nullcontext():
            self.model = Model()
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.step = dpt.data_parallel(self.eager_step, build_strategy=strategy)

    def eager_step(self, items, words, images):
        loss = F.cross_entropy(self.model(items, words, images), words)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def train(self, steps=range(3)):
        return [float(self.step(*batch(i))) for i in steps]

    def weights(self):
        return np.concatenate([x.numpy().ravel() for x in self.model.parameters()])

    def checkpointer(self, folder):
        return dpt.Checkpointer(folder, model=self.model, optimizer=self.optimizer)


def batch(seed, rows=5):
    rng = np.random.default_rng(seed)
    return (
        rng.integers(0, 23, (rows, 3)),
        rng.integers(0, 11, rows),
        rng.normal(size=(rows, 1, 4, 4)),
    )
