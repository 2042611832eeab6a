"""The job that soak.py and recovery.py kill.

Its arguments: a folder, the steps in all, and the steps per save, or 0 for no saves.
"""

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

dpt.seed(1)
if "--mlp" in sys.argv:  # as in workloads.py
    rows, batch_size, features, classes = 1024, 64, 784, 10
    body = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128))
    model = nn.Sequential(body, nn.Linear(128, classes))
else:
    rows, batch_size, features, classes = 90, 14, 256, 4
    body = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1D(256), nn.ReLU(), nn.Dropout(0.3))
    model = nn.Sequential(body, nn.Linear(256, classes))

data = np.random.default_rng(0)
columns = [data.normal(size=(rows, features)).astype("f4"), data.integers(classes, size=rows)]
loader = dpt.io.DataLoader(dpt.io.TensorDataset(columns), batch_size=batch_size, shuffle=True)

schedule = dpt.optimizer.lr.CosineAnnealingDecay(0.01, T_max=1000)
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
        if not steps_per_save:  # in one write, so that no other output can split it
            os.write(
                1, f"start {os.environ['DPT_RESTART_COUNT']} step {progress['step']}\n".encode()
            )
            continue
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
