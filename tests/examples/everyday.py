"""Four everyday jobs, as users write them. Rank 0 prints what each learned, as JSON."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dpt
from dpt import nn
from dpt.distributed import get_rank
from dpt.nn import functional as F

FOLDER = Path(sys.argv[1])


def descend(loss, optimizer):
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    return loss


def regression(rng):
    table = pd.DataFrame({"size": rng.normal(size=90), "is_red": rng.random(90) < 0.5})
    table["price"] = 2 * table["size"] - table["is_red"] + rng.normal(0, 0.1, 90)
    training = table.sample(frac=0.7, random_state=0)
    validation, features = table.drop(training.index), ["size", "is_red"]
    dataset = dpt.io.TensorDataset([training[features], training[["price"]]])
    loader = dpt.io.DataLoader(dataset, batch_size=21, shuffle=True)
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = dpt.optimizer.Adam(0.05, parameters=model.parameters())
    train = dpt.data_parallel(lambda x, y: descend(F.mse_loss(model(x), y), optimizer))
    error = dpt.data_parallel(lambda x, y: F.mse_loss(model(x), y))

    best = {"error": np.inf, "epoch": 0, "weights": None}
    checkpointer = dpt.Checkpointer(FOLDER / "run", model=model, optimizer=optimizer, best=best)
    for epoch in range(100):
        for x, y in (progress := dpt.Progress(loader)):
            progress.note(loss=train(x, y))
        if (now := error(validation[features], validation[["price"]])) < best["error"]:
            best.update(error=now, epoch=epoch, weights=copy.deepcopy(model.state_dict()))
        elif epoch - best["epoch"] == 6:
            break
    checkpointer.save()
    best.clear()
    checkpointer.restore()
    model.set_state_dict(best["weights"])
    restored = error(validation[features], validation[["price"]])
    return {"epochs": epoch, "best": best["error"], "last": now, "restored": restored}


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(12, 8, sparse=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 2))

    def forward(self, ids):
        return self.head(F.sequence_pool(self.words(ids), "average"))


def sentences(rng):
    """Word 0 or 1 gives the label, and the others are filler."""
    labels = rng.integers(0, 2, 60)
    samples = [(np.append(rng.integers(2, 12, rng.integers(4)), y), y) for y in labels]
    model = Classifier()
    optimizer = dpt.optimizer.RMSProp(0.03, parameters=model.parameters())
    train = dpt.data_parallel(lambda x, y: descend(F.cross_entropy(model(x), y), optimizer))

    def ragged(batch):
        return [ids for ids, _ in batch], np.array([label for _, label in batch])

    for _ in range(5):
        for x, y in dpt.io.DataLoader(samples, batch_size=15, shuffle=True, collate_fn=ragged):
            loss = train(x, y)
    dpt.jit.save(model, FOLDER / "sentences", [dpt.static.InputSpec([None], "int64", lod_level=1)])
    return {"loss": loss}


def fine_tuning(rng):
    def network(classes):
        body = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh())
        return nn.Sequential(("body", body), ("head", nn.Linear(12, classes)))

    @dpt.data_parallel
    def train(model, optimizer, x, y):
        return descend(F.cross_entropy(model(x), y), optimizer)

    def fit(model, labels):
        optimizer = dpt.optimizer.AdamW(0.05, parameters=model.parameters())
        return [train(model, optimizer, x, labels) for _ in range(30)][-1]

    x = rng.normal(size=(45, 4))
    fit(first := network(2), (x[:, 0] > 0).astype(int))
    dpt.save(first.state_dict(), FOLDER / "first.pdparams")
    model, saved = network(2), dpt.load(FOLDER / "first.pdparams")
    model.set_state_dict(saved)
    model.head = nn.Linear(12, 3)
    model.body[0].weight.stop_gradient, model.body[0].bias.requires_grad = True, False
    loss = fit(model, np.digitize(x[:, 0], [-0.5, 0.5]))
    moved = {k: (v - saved[k]).abs().max() for k, v in model.state_dict().items() if "body" in k}
    return {"loss": loss, **moved}


def gan(rng):
    real = rng.normal([2, -1], 0.3, (93, 2))
    generator = nn.Linear(2, 2)
    critic = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 1))
    average = copy.deepcopy(generator)
    generating, judging = (
        dpt.optimizer.Adam(0.02, 0.5, parameters=x.parameters()) for x in (generator, critic)
    )

    def loss(points, label):
        scores = critic(points)
        return F.binary_cross_entropy_with_logits(scores, dpt.full_like(scores, label))

    @dpt.data_parallel
    def train(points):
        fake = generator(dpt.randn(points.shape))
        descend(loss(points, 1) + loss(fake.detach(), 0), judging)
        descend(loss(fake, 1), generating)
        for kept, now in zip(average.parameters(), generator.parameters(), strict=True):
            kept.data = 0.98 * kept + 0.02 * now

    centre = [None, None]
    for _ in range(80):
        for points in dpt.io.DataLoader(real, batch_size=31, shuffle=True):
            train(points)
        if get_rank() == 0:
            with dpt.no_grad():
                centre = average(dpt.randn([200, 2])).mean(0)
    return dict(zip("xy", centre, strict=True))


learned = {}
for job in regression, sentences, fine_tuning, gan:
    dpt.seed(1)
    learned[job.__name__] = job(np.random.default_rng(0))
if get_rank() == 0:
    print(json.dumps(learned, default=float))
