"""The workloads' models and optimizers in dpt."""

from workloads import EPSILON, LEARNING_RATE, MOMENTUM, BagOfWords, Convolutional, Transformer

import dpt
from dpt import nn
from dpt.nn import functional as F
from dpt.nn.initializer import Assign


class Bags(nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.weight = self.create_parameter(table.shape, Assign(table))

    def forward(self, texts):
        return F.sequence_pool(F.embedding(texts, self.weight, sparse=True), "sum")


class Embeddings(nn.Layer):
    def __init__(self, tables):
        super().__init__()
        self.characters, self.places = (self.create_parameter(x.shape, Assign(x)) for x in tables)

    def forward(self, ids):
        return F.embedding(ids, self.characters) + self.places


class Block(nn.Layer):
    def __init__(self, workload, linears):
        super().__init__()
        self.heads = workload.heads
        self.first_norm, self.second_norm = (nn.LayerNorm(workload.width) for _ in range(2))
        self.project, self.mix, self.up, self.down = linears

    def forward(self, x):
        projected = self.project(self.first_norm(x)).reshape([0, 0, 3, self.heads, -1])
        attended = F.scaled_dot_product_attention(*projected.unbind(2), is_causal=True)
        x = x + self.mix(attended.flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


def build(workload):
    linears = [nn.Linear(*w.shape, Assign(w), Assign(b)) for w, b in workload.layers()]
    if isinstance(workload, BagOfWords):
        model = nn.Sequential(Bags(workload.table()), *(x for y in linears for x in (nn.Tanh(), y)))
        return model, dpt.optimizer.Adagrad(LEARNING_RATE, EPSILON, model.parameters())
    if isinstance(workload, Transformer):
        blocks = [Block(workload, linears[4 * i :][:4]) for i in range(workload.blocks)]
        ending = nn.LayerNorm(workload.width), linears[-1]
        model = nn.Sequential(Embeddings(workload.tables()), *blocks, *ending)
        settings = {"parameters": model.parameters(), "weight_decay": workload.weight_decay}
        return model, dpt.optimizer.AdamW(workload.learning_rate, **settings)
    layers = []
    if isinstance(workload, Convolutional):
        for weight, bias in workload.filters():
            initial = {"weight_attr": Assign(weight), "bias_attr": Assign(bias)}
            layers += [nn.Conv2D(*weight.shape[1::-1], 3, padding=1, **initial)]
            layers += [nn.ReLU(), nn.MaxPool2D(2)]
        layers += [nn.Flatten(), linears[0], nn.ReLU(), linears[1]]
    else:
        for linear, relu in zip(linears, workload.relu_after, strict=True):
            layers += [linear, nn.ReLU()] if relu else [linear]
    model = nn.Sequential(*layers)
    return model, dpt.optimizer.Momentum(LEARNING_RATE, MOMENTUM, parameters=model.parameters())
