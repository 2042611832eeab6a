"""A run with all that must resume. As a script: FOLDER EVENT COUNT, for SIGTERM at that event."""

import hashlib
import os
import signal
import sys

import numpy as np

import dpt
from dpt import callbacks, nn
from dpt.io import BatchSampler, DataLoader, WeightedRandomSampler


class Noisy(dpt.io.Dataset):
    def __init__(self, length):
        self.points = np.random.RandomState(length).randn(length, 4)

    def __getitem__(self, index):
        x = self.points[index]
        return (x + dpt.io.get_rng().normal(0, 0.1, 4)).astype("float32"), int(x[0] > x[1])

    def __len__(self):
        return len(self.points)


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4, bias_attr=False), nn.BatchNorm1D(4), nn.Dropout())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.body(x)) + 0.1 * dpt.rand([x.shape[0], 2])  # in validation too


class History(callbacks.Callback):
    """It also freezes a layer's statistics, and changes the rate in a way that must not repeat."""

    def on_train_begin(self, logs):
        self.entries = []

    def on_epoch_begin(self, epoch, logs):
        self.epoch = epoch
        self.model.optimizer.set_lr(self.model.optimizer.get_lr() * 0.9)
        if epoch:
            self.model.network.body[1].eval()

    def on_epoch_end(self, epoch, logs):
        self.entries.append(["train", self.epoch, logs])

    def on_eval_end(self, logs):
        self.entries.append(["eval", self.epoch, logs])

    def state_dict(self):
        return {"entries": self.entries}


def at(event, count, action):
    """A callback that acts when it gets the event for the `count`th time."""
    calls = []

    def note(self, *arguments):
        calls.append(arguments)
        if len(calls) == count:
            action()

    return type("At", (callbacks.Callback,), {event: note})()


def terminate():
    if dpt.distributed.get_rank() == dpt.distributed.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGTERM)


def train(folder, *extra, shares_loader=False, **options):
    """Returns the history and the weights. It stops early, after 3 epochs of 3 batches."""
    dpt.seed(3)
    model, history = dpt.Model(Network()), History()
    optimizer = dpt.optimizer.Adam(0.05, parameters=model.parameters())
    model.prepare(optimizer, nn.CrossEntropyLoss(), dpt.metric.Accuracy(), **options)
    sampler = BatchSampler(sampler=WeightedRandomSampler(range(1, 20), 22), batch_size=8)
    loader = DataLoader(Noisy(19), batch_sampler=sampler)
    listed = [
        history,
        callbacks.EarlyStopping(patience=2, min_delta=9, verbose=0),
        callbacks.ReduceLROnPlateau(patience=1, min_delta=9, verbose=0),
        *extra,
    ]
    held_out = loader if shares_loader else Noisy(14)
    options = {"save_dir": folder, "callbacks": listed, "accumulate_grad_batches": 2}
    model.fit(loader, held_out, 8, epochs=9, verbose=0, **options)
    weights = b"".join(x.numpy().tobytes() for x in model.network.state_dict().values())
    return history.entries, hashlib.sha256(weights).hexdigest()


class OwnNumbers(dpt.io.IterableDataset):
    def __iter__(self):
        return iter(np.arange(7.0)[dpt.distributed.get_rank() :: dpt.distributed.get_world_size()])


def mean_of_local_streams():
    model = dpt.Model(nn.Identity())
    model.prepare(loss=dpt.mean)
    return model.evaluate(DataLoader(OwnNumbers(), batch_size=3, local=True), verbose=0)["loss"]


if __name__ == "__main__":
    folder, event, count = sys.argv[1:]
    sharded = dpt.static.BuildStrategy(
        reduce_strategy=dpt.static.BuildStrategy.ReduceStrategy.Reduce
    )
    result = train(folder, at(event, int(count), terminate), build_strategy=sharded)
    assert mean_of_local_streams() == [3]
    if dpt.distributed.get_rank() == 0:
        print(result)
