"""dpt, on as many workers as it is launched with."""

import sys

from workloads import LEARNING_RATE, MOMENTUM, WORKLOADS, serve

import dpt
from dpt import nn

workload = WORKLOADS[sys.argv[1]]

layers: list[nn.Layer] = []
for (weight, bias), relu in zip(workload.layers(), workload.relu_after, strict=True):
    linear = nn.Linear(*weight.shape, nn.initializer.Assign(weight), nn.initializer.Assign(bias))
    layers += [linear, nn.ReLU()] if relu else [linear]
model = nn.Sequential(*layers)
optimizer = dpt.optimizer.Momentum(LEARNING_RATE, MOMENTUM, parameters=model.parameters())


@dpt.data_parallel
def train_step(images, labels):
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


def step(images, labels):
    return float(train_step(images, labels))


if __name__ == "__main__":
    serve(step, workload.batches(), dpt.distributed.get_rank(), dpt.distributed.broadcast_object)
