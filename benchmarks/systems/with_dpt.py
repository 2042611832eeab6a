"""dpt, on as many workers as it is launched with. A second argument enlarges `bow`'s table."""

import dataclasses
import sys

from workloads import EPSILON, LEARNING_RATE, MOMENTUM, WORKLOADS, BagOfWords, serve

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.nn.initializer import Assign

workload = WORKLOADS[sys.argv[1]]
if len(sys.argv) > 2:
    workload = dataclasses.replace(workload, spread=int(sys.argv[2]))


class Bags(nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.weight = self.create_parameter(table.shape, Assign(table))

    def forward(self, texts):
        return F.sequence_pool(F.embedding(texts, self.weight, sparse=True), "sum")


linears = [nn.Linear(*w.shape, Assign(w), Assign(b)) for w, b in workload.layers()]
if isinstance(workload, BagOfWords):
    model = nn.Sequential(Bags(workload.table()), *(x for y in linears for x in (nn.Tanh(), y)))
    optimizer = dpt.optimizer.Adagrad(LEARNING_RATE, EPSILON, model.parameters())
else:
    layers: list[nn.Layer] = []
    for linear, relu in zip(linears, workload.relu_after, strict=True):
        layers += [linear, nn.ReLU()] if relu else [linear]
    model = nn.Sequential(*layers)
    optimizer = dpt.optimizer.Momentum(LEARNING_RATE, MOMENTUM, parameters=model.parameters())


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
