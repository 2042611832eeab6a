"""PyTorch: one process, or DistributedDataParallel over gloo when torchrun starts it.

With `--compile`, the model and its loss run under torch.compile.
"""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch_architectures
import torch_models
from architectures import Architecture
from workloads import BagOfWords, serve, workload_named

workload = workload_named(sys.argv[1])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.set_flush_denormal(True)
torch.sparse.check_sparse_tensor_invariants.disable()


def own_rows(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).chunk(size)[rank]


def own_bags(texts: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    own = [texts[row] for row in own_rows(np.arange(len(texts)))]
    offsets = np.cumsum([0, *map(len, own[:-1])])
    return torch.from_numpy(np.concatenate(own)), torch.from_numpy(offsets)


is_published, checked = isinstance(workload, Architecture), None
model, optimizers = (torch_architectures if is_published else torch_models).build(workload)
loss_of = torch_models.WithLoss(model)
if is_published:
    batches = workload.batches()
    if not workload.is_repeatable:
        checked = loss_of.eval()(*(torch.from_numpy(x[:1]) for x in batches[0])).item()
        loss_of.train()
    batches = [tuple(map(own_rows, batch)) for batch in batches]
else:
    batches = workload.batches(own_bags if isinstance(workload, BagOfWords) else own_rows)
    batches = [(x, own_rows(labels)) for x, labels in batches]
if "--compile" in sys.argv:
    loss_of = torch.compile(loss_of)
if size > 1:
    dist.init_process_group("gloo")
    loss_of = torch.nn.parallel.DistributedDataParallel(
        loss_of, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )


def step(*batch: torch.Tensor) -> float:
    return torch_models.train(loss_of, optimizers, *batch).item()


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


serve(step, batches, rank, share, whole_loss, checked)
