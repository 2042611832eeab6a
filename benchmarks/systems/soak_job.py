"""The job that soak.py kills. Its arguments: a folder, the steps in all, and the steps per save."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import dpt
from dpt import nn
from dpt.nn import functional as F

folder, steps, steps_per_save = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
is_main = dpt.distributed.get_rank() == 0

data = np.random.default_rng(0)
samples = dpt.io.TensorDataset(
    [data.normal(size=(90, 256)).astype("f4"), data.integers(4, size=90)]
)
loader = dpt.io.DataLoader(samples, batch_size=14, shuffle=True)

dpt.seed(1)
body = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1D(256), nn.ReLU(), nn.Dropout(0.3))
model = nn.Sequential(body, nn.Linear(256, 4))
schedule = dpt.optimizer.lr.CosineAnnealingDecay(0.01, T_max=steps)
adagrad = dpt.optimizer.Adagrad(schedule, parameters=body.parameters())
adam = dpt.optimizer.Adam(schedule, parameters=model[1].parameters())


@dpt.data_parallel
def train_step(x, labels):
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    for optimizer in (adagrad, adam):
        optimizer.step()
        optimizer.clear_grad()
    return loss


progress = {"step": 0, "losses": []}
checkpointer = dpt.Checkpointer(
    folder, model=model, adagrad=adagrad, adam=adam, loader=loader, progress=progress
)
checkpointer.restore()
while progress["step"] < steps:
    for x, labels in loader:
        progress["losses"].append(float(train_step(x, labels)))
        schedule.step()
        progress["step"] += 1
        if progress["step"] == steps:
            break
        if is_main:
            print(progress["step"], os.getpid(), flush=True)
        if progress["step"] % steps_per_save == 0:
            checkpointer.save()

if is_main:
    final = {**model.state_dict(), "losses": np.array(progress["losses"])}
    dpt.save(final, folder / "final.safetensors")
    print(steps, os.getpid(), flush=True)
if "--linger" in sys.argv:  # a kill that comes late must still find a job
    signal.pause()
