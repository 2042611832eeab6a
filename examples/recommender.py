"""Predicts clicks from four sparse tables, on a made-up log. These print the same results:

python examples/recommender.py
dpt-launch -n 2 examples/recommender.py
CPU_NUM=2 python examples/recommender.py
"""

import argparse

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

FIELDS = {"user": 2000, "item": 1000, "category": 20, "hour": 24}

parser = argparse.ArgumentParser(description="Predict clicks from four sparse tables.")
parser.add_argument("--epochs", type=int, default=4, help="default: %(default)s")
options = parser.parse_args()
if options.epochs < 1:
    parser.error("--epochs must be at least 1")


def click_log(length):
    """Users and items have hidden tastes, some items are more popular, and evenings are busier."""
    rng = np.random.default_rng(0)
    user, item, hour = (rng.integers(FIELDS[x], size=length) for x in ("user", "item", "hour"))
    category = item % FIELDS["category"]
    tastes, styles = (rng.normal(size=(FIELDS[name], 2)) for name in ("user", "category"))
    appeal = (tastes[user] * styles[category]).sum(1) + rng.normal(size=FIELDS["item"])[item]
    clicked = appeal + hour / 12 - 2 > rng.logistic(size=length)
    return np.stack([user, item, category, hour], axis=1), clicked.astype("float32")


class DeepFM(nn.Layer):
    """Adds the dot products of all pairs of a row's vectors to what an MLP makes of them."""

    def __init__(self, width):
        super().__init__()
        self.tables = nn.LayerList([nn.Embedding(n, width, sparse=True) for n in FIELDS.values()])
        self.mlp = nn.Sequential(nn.Linear(len(FIELDS) * width, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, ids):
        vectors = dpt.stack([table(ids[:, i]) for i, table in enumerate(self.tables)], axis=1)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return pairs + self.mlp(vectors.flatten(1))[:, 0]


log = click_log(100_000)
train_set = dpt.io.TensorDataset([column[:90_000] for column in log])
test_set = dpt.io.TensorDataset([column[90_000:] for column in log])

dpt.seed(1)
train_loader = dpt.io.DataLoader(train_set, batch_size=512, shuffle=True)
test_loader = dpt.io.DataLoader(test_set, batch_size=2000)
model = DeepFM(width=8)
# With lazy_mode, an update touches only the rows that its batch used.
optimizer = dpt.optimizer.Adam(0.005, parameters=model.parameters(), lazy_mode=True)


@dpt.data_parallel
def train_step(ids, clicked):
    loss = F.binary_cross_entropy_with_logits(model(ids), clicked)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


@dpt.data_parallel
def predict(ids):
    return F.sigmoid(model(ids))


for epoch in range(1, options.epochs + 1):
    loss, auc = 0.0, dpt.metric.Auc()
    for ids, clicked in (batches := dpt.Progress(train_loader, f"epoch {epoch}")):
        batches.note(loss=(batch_loss := train_step(ids, clicked)))
        loss += float(batch_loss) * len(clicked) / len(train_set)
    for ids, clicked in test_loader:
        auc.update(predict(ids), clicked)
    if dpt.distributed.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss:.4f}, test AUC {auc.accumulate():.4f}")
