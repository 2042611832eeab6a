"""PyTorch: one process, or DistributedDataParallel over gloo when torchrun starts it."""

import os
import sys

import torch
import torch.distributed as dist
from workloads import LEARNING_RATE, MOMENTUM, WORKLOADS, serve

workload = WORKLOADS[sys.argv[1]]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.set_flush_denormal(True)

layers: list[torch.nn.Module] = []
for (weight, bias), relu in zip(workload.layers(), workload.relu_after, strict=True):
    linear = torch.nn.Linear(*weight.shape)
    linear.load_state_dict({"weight": torch.from_numpy(weight).T, "bias": torch.from_numpy(bias)})
    layers += [linear, torch.nn.ReLU(inplace=True)] if relu else [linear]
model: torch.nn.Module = torch.nn.Sequential(*layers)
if size > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )
optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)


def step(images: torch.Tensor, labels: torch.Tensor) -> float:
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def share(count: int) -> int:
    message = torch.tensor(count)
    if size > 1:
        dist.broadcast(message, 0)
    return int(message)


def whole_loss(own: float) -> float:
    total = torch.tensor(own)
    if size > 1:
        dist.all_reduce(total)
    return float(total) / size


batches = [[torch.from_numpy(a).chunk(size)[rank] for a in batch] for batch in workload.batches()]
serve(step, batches, rank, share, whole_loss)
