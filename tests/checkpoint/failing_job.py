"""A run whose workers fail as planned. Its arguments: a folder, a plan, and the script's habits.

The plan has an entry for each start of the script: a list of [place, rank] or [place, rank, how].
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import dpt
from collectives.health import recovery
from dpt import distributed, nn, static
from dpt.nn import functional as F
from dpt.runtime.shared_state import Update
from dpt.runtime.workers import signals

SAMPLES, BATCH, EPOCHS = 36, 6, 3
folder, plan, habits = Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
rank, size = distributed.get_rank(), distributed.get_world_size()
start = int(os.environ.get("DPT_RESTART_COUNT", 0))
failures = plan[start] if start < len(plan) else []


def reach(place):
    for how, *_ in (x[2:] or ["kill"] for x in failures if x[:2] == [place, rank]):
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif how == "raise":
            raise ValueError("the script's own")
        elif how == "pause":
            time.sleep(1)
        elif how == "wait":
            time.sleep(1)  # until the launcher has heard of the last iteration
            print("waiting", flush=True)
            while not signals.received:
                time.sleep(0.01)
        elif how == "kill a helper":
            psutil.Process().children()[0].kill()
        elif how == "stop a helper, and terminate":
            psutil.Process().children()[0].suspend()
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()


def closing(update, original=Update.closing):
    """A rank can fail with its share of a shared update not yet marked as done, or just after."""
    mark, barrier = original(update)

    def at(stage):
        return lambda: reach(f"{stage} {len(progress['losses']) + 1}")

    return [at("updating"), mark, at("updated"), barrier]


Update.closing = closing


class Samples(dpt.io.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return np.random.default_rng(index).normal(size=8).astype("f4"), index % 3


dpt.seed(1)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1D(16), nn.Dropout(0.3), nn.Linear(16, 3))
schedule = dpt.optimizer.lr.ExponentialDecay(0.05, 0.95)
optimizer = dpt.optimizer.Adam(schedule, parameters=model.parameters())
loader = dpt.io.DataLoader(Samples(), batch_size=BATCH, shuffle=True, num_workers=2)
progress = {"epoch": 0, "losses": [], "scores": [], "best": 0}

strategy = static.BuildStrategy(
    shard_parameters="shard_parameters" in habits, defer_gradient_sync="defer" in habits
)
if "Reduce" in habits:
    strategy.reduce_strategy = strategy.ReduceStrategy.Reduce
decorate = dpt.data_parallel(trace="untraced" not in habits, build_strategy=strategy)


@decorate
def accumulate(x, labels):
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    return loss


@decorate
def update(x, labels):
    loss = accumulate(x, labels)
    optimizer.step()
    optimizer.clear_grad()
    return loss


@decorate
def score(x):
    return model(x).mean()


def iterate(number, x, labels):
    reach(f"before {number}")
    if "local" in habits:
        x, labels = (dpt.io.local(np.array_split(each.numpy(), size)[rank]) for each in (x, labels))
    if "resized" in habits:
        x, labels = x[: 2 + number % 5], labels[: 2 + number % 5]
    loss = accumulate(x, labels)
    reach(f"within {number}")
    if number % 2 == 0:
        loss = update(x, labels)
        schedule.step()
    if recovery.is_alone:
        reach("alone")
    reach(f"after {number}")
    distributed.barrier()
    if "all_reduce" in habits:
        distributed.all_reduce(dpt.ones([1]))
    if "rank 0's own" in habits and rank == 0 and number == 9:
        progress["best"] = number
    progress["losses"].append(float(loss))
    if number == 4:
        reach("saving")
        checkpointer.save()


def validate():
    model.eval()
    for number, (x, _) in enumerate(dpt.io.DataLoader(Samples(), batch_size=12)):
        reach(f"validation {progress['epoch']}.{number}")
        total = score(x)
        distributed.all_reduce(total, distributed.ReduceOp.MAX)
        progress["scores"].append(float(total))
    model.train()


class Failures(dpt.callbacks.Callback):
    has_begun = False

    def on_train_batch_begin(self, step, logs=None):
        if not self.has_begun:
            self.has_begun = True
            announce()
        reach(f"before {len(progress['losses']) + 1}")

    def on_train_batch_end(self, step, logs=None):
        progress["losses"].append(0.0)

    def state_dict(self):
        return {"losses": list(progress["losses"])}

    def set_state_dict(self, state):
        progress.update(state)


def announce():
    if rank == 0:
        print(f"from {len(progress['losses'])} on {size}", flush=True)


if "fit" in habits:
    trainer = dpt.Model(model)
    trainer.prepare(optimizer, nn.CrossEntropyLoss(), dpt.metric.Accuracy())
    options = {"accumulate_grad_batches": 2, "callbacks": [Failures()], "verbose": 0}
    trainer.fit(loader, Samples(), BATCH, EPOCHS, save_dir=folder, save_freq=9, **options)
else:
    parts = {"model": model, "optimizer": optimizer, "loader": loader, "progress": progress}
    checkpointer = dpt.Checkpointer(folder, **parts)
    checkpointer.restore()
    announce()
    for epoch in range(progress["epoch"], EPOCHS):
        for batch in loader:
            iterate(len(progress["losses"]) + 1, *batch)
        validate()
        progress["epoch"] = epoch + 1

weights = {name: x.numpy().tobytes().hex() for name, x in model.state_dict().items()}
if rank == 0:
    print(json.dumps({**weights, **progress}))
