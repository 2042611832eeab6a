"""PyTorch on one GPU: eagerly, or replaying a CUDA graph if the second argument is "graph".

As with dpt, products are in full float32, and each batch comes from the host.
"""

import sys

import torch
from torch_models import WithLoss, build, train
from workloads import WORKLOADS, serve

workload, is_graph = WORKLOADS[sys.argv[1]], sys.argv[2] == "graph"
torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
model, optimizers = build(workload, "cuda", capturable=is_graph)
model = WithLoss(model)
batches = [
    (x, torch.from_numpy(labels).pin_memory())
    for x, labels in workload.batches(lambda x: torch.from_numpy(x).pin_memory())
]
inputs = [x.cuda() for x in batches[0]]
graph = loss = None
WARM_UP_STEPS = 3
calls = 0


def step(*batch):
    global calls, graph, loss
    calls += 1
    for target, source in zip(inputs, batch, strict=True):
        target.copy_(source, non_blocking=True)
    if not is_graph or calls <= WARM_UP_STEPS:
        return train(model, optimizers, *inputs).item()
    if graph is None:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = train(model, optimizers, *inputs)
    graph.replay()
    return loss.item()


with torch.cuda.stream(torch.cuda.Stream()):  # a graph's warm-up must not use the default one
    serve(step, batches)
