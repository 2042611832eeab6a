"""dpt, on as many workers as it is launched with. A second argument enlarges `bow`'s table."""

import dataclasses
import sys

from dpt_models import build
from workloads import WORKLOADS, serve

import dpt
from dpt.nn import functional as F

workload = WORKLOADS[sys.argv[1]]
if len(sys.argv) > 2:
    workload = dataclasses.replace(workload, spread=int(sys.argv[2]))
model, optimizer = build(workload)


@dpt.data_parallel
def train_step(inputs, labels):
    loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def step(inputs, labels):
    return float(train_step(inputs, labels))


if __name__ == "__main__":
    serve(step, workload.batches(), dpt.distributed.get_rank(), dpt.distributed.broadcast_object)
