"""PyTorch: one process, or DistributedDataParallel over gloo when torchrun starts it."""

import os
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch_models import build, train
from workloads import WORKLOADS, BagOfWords, serve

workload = WORKLOADS[sys.argv[1]]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.set_flush_denormal(True)
torch.sparse.check_sparse_tensor_invariants.disable()


def own_rows(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).chunk(size)[rank]


def own_bags(texts: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    own = [texts[row] for row in own_rows(np.arange(len(texts)))]
    offsets = np.cumsum([0, *map(len, own[:-1])])
    return torch.from_numpy(np.concatenate(own)), torch.from_numpy(offsets)


model, optimizers = build(workload)
batches = workload.batches(own_bags if isinstance(workload, BagOfWords) else own_rows)
if size > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )


def step(inputs: Any, labels: torch.Tensor) -> float:
    return train(model, optimizers, inputs, labels).item()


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
