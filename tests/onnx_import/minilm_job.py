"""Fine-tunes the encoder at the path that it is given, with a new head."""

import sys

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

dpt.seed(0)
encoder, head = dpt.onnx.load(sys.argv[1]), nn.Linear(384, 2)
optimizer = dpt.optimizer.AdamW(1e-4, parameters=encoder.parameters() + head.parameters())


@dpt.data_parallel
def step(ids, mask, labels):
    states = encoder(ids, attention_mask=mask, token_type_ids=dpt.zeros_like(ids))
    loss = F.cross_entropy(head(states[:, 0]), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


generator = np.random.default_rng(0)
ids, mask = generator.integers(1000, 9000, (5, 8)), np.arange(8) < generator.integers(3, 9, (5, 1))
losses = [float(step(ids, mask.astype("int64"), np.arange(5) % 2)) for _ in range(4)]
assert losses[-1] < 0.8 * losses[0], losses
assert "gather" not in step.explain(), step.explain()
