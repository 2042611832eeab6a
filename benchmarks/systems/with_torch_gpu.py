"""PyTorch on one GPU. As with dpt, it uses no TF32, and each batch comes from the host."""

import argparse
import itertools

import torch
import torch_architectures
import torch_models
from architectures import Architecture
from workloads import WORKLOADS, serve

STEPS_BEFORE_CAPTURE = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", choices=WORKLOADS)
parser.add_argument("mode", choices=["eager", "compile", "graph"])
parser.add_argument("--bfloat16", action="store_true", help="under autocast")
options = parser.parse_args()

workload, is_graph = WORKLOADS[options.workload], options.mode == "graph"
is_published = isinstance(workload, Architecture)
torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
build = (torch_architectures if is_published else torch_models).build
model, optimizers = build(workload, "cuda", capturable=is_graph)
plain = torch_models.WithLoss(model)
forward = torch.compile(plain) if options.mode == "compile" else plain

pinned = {}  # many batches share their inputs
arrays = workload.batches()
for array in itertools.chain.from_iterable(arrays):
    if array.ctypes.data not in pinned:
        pinned[array.ctypes.data] = torch.from_numpy(array).pin_memory()
batches = [[pinned[array.ctypes.data] for array in batch] for batch in arrays]
inputs = [x.cuda() for x in batches[0]]
calls = itertools.count()
graph = captured_loss = None


def loss_of(*batch):
    with torch.autocast("cuda", torch.bfloat16, enabled=options.bfloat16):
        return forward(*batch)


def step(*batch):
    global graph, captured_loss
    for target, source in zip(inputs, batch, strict=True):
        target.copy_(source, non_blocking=True)
    if not is_graph or next(calls) < STEPS_BEFORE_CAPTURE:
        return torch_models.train(loss_of, optimizers, *inputs).item()
    if graph is None:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured_loss = torch_models.train(loss_of, optimizers, *inputs)
    graph.replay()
    return captured_loss.item()


@torch.no_grad()
def untrained_loss():
    loss = plain.eval()(*(x[:1] for x in inputs)).item()
    plain.train()
    return loss


checked = untrained_loss() if is_published and not workload.is_repeatable else None
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):  # a graph's warm-up must not use the default one
    serve(step, batches, untrained_loss=checked)
