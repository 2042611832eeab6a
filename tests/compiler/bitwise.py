"""Prints a hash of the weights after 200 float32 steps of a model with all the hard parts."""

import hashlib
import sys

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.static import BuildStrategy

words = nn.Embedding(300, 32, sparse=True)
tower = nn.Sequential(
    nn.Linear(32, 640), nn.BatchNorm1D(640), nn.ReLU(), nn.Dropout(0.2), nn.Linear(640, 3)
)
optimizer = dpt.optimizer.Adam(
    0.01, parameters=words.parameters() + tower.parameters(), lazy_mode=True
)
strategy = BuildStrategy(shard_parameters=True)
if sys.argv[1] != "sharded":
    strategy = BuildStrategy(reduce_strategy=BuildStrategy.ReduceStrategy[sys.argv[1]])


@dpt.data_parallel(build_strategy=strategy)
def step(ids, features, labels):
    loss = F.cross_entropy(tower(F.sequence_pool(words(ids), "sqrt") + features), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()


rng = np.random.default_rng(0)
data = dpt.io.TensorDataset([rng.normal(size=(103, 32)), rng.integers(0, 3, 103)])
for _ in range(50):
    for features, labels in dpt.io.DataLoader(data, batch_size=33, shuffle=True):
        step([rng.integers(0, 300, rng.integers(9)) for _ in range(len(labels))], features, labels)
state = [x.numpy() for layer in (words, tower) for x in layer.state_dict().values()]
assert all(np.isfinite(x).all() for x in state)
print(hashlib.sha256(b"".join(x.tobytes() for x in state)).hexdigest())
