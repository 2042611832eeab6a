"""PyTorch: one process, or DistributedDataParallel over gloo when torchrun starts it."""

import os
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from workloads import EPSILON, LEARNING_RATE, MOMENTUM, WORKLOADS, BagOfWords, serve

workload = WORKLOADS[sys.argv[1]]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.set_flush_denormal(True)
torch.sparse.check_sparse_tensor_invariants.disable()


class Bags(torch.nn.EmbeddingBag):
    def forward(self, ids_and_offsets: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return super().forward(*ids_and_offsets)


def linear_of(weight: np.ndarray, bias: np.ndarray) -> torch.nn.Linear:
    linear = torch.nn.Linear(*weight.shape)
    linear.load_state_dict({"weight": torch.from_numpy(weight).T, "bias": torch.from_numpy(bias)})
    return linear


def own_rows(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).chunk(size)[rank]


def own_bags(texts: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    own = [texts[row] for row in own_rows(np.arange(len(texts)))]
    offsets = np.cumsum([0, *map(len, own[:-1])])
    return torch.from_numpy(np.concatenate(own)), torch.from_numpy(offsets)


linears = [linear_of(*pair) for pair in workload.layers()]
model = torch.nn.Sequential()
if isinstance(workload, BagOfWords):
    table = torch.from_numpy(workload.table())
    bags = Bags.from_pretrained(table, freeze=False, mode="sum", sparse=True)
    for linear in linears:
        model.extend([torch.nn.Tanh(), linear])
    optimizers = [  # the fused kernel takes no sparse gradients
        torch.optim.Adagrad(bags.parameters(), LEARNING_RATE, eps=EPSILON),
        torch.optim.Adagrad(model.parameters(), LEARNING_RATE, eps=EPSILON, fused=True),
    ]
    model.insert(0, bags)
    batches = workload.batches(own_bags)
else:
    for linear, relu in zip(linears, workload.relu_after, strict=True):
        model.extend([linear, torch.nn.ReLU(inplace=True)] if relu else [linear])
    optimizers = [torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)]
    batches = workload.batches(own_rows)
if size > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )


def step(inputs: Any, labels: torch.Tensor) -> float:
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    for optimizer in optimizers:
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


serve(step, [(x, own_rows(labels)) for x, labels in batches], rank, share, whole_loss)
