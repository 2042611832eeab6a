"""The workloads' models and optimizers in PyTorch, each with its fastest settings."""

import torch
from torch import nn
from torch.nn import functional as F
from workloads import EPSILON, LEARNING_RATE, MOMENTUM, BagOfWords, Convolutional, Transformer


class Bags(nn.EmbeddingBag):
    def forward(self, ids_and_offsets):
        return super().forward(*ids_and_offsets)


class Embeddings(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.characters, self.places = (nn.Parameter(torch.from_numpy(x)) for x in tables)

    def forward(self, ids):
        return F.embedding(ids, self.characters) + self.places


class Block(nn.Module):
    def __init__(self, workload, linears):
        super().__init__()
        self.heads = workload.heads
        self.first_norm, self.second_norm = (nn.LayerNorm(workload.width) for _ in range(2))
        self.project, self.mix, self.up, self.down = linears

    def forward(self, x):
        projected = self.project(self.first_norm(x)).unflatten(2, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


def filled(layer, weight, bias):
    layer.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    return layer


def build(workload, device="cpu", **adam_options):
    """The model, and its optimizers."""
    linears = [filled(nn.Linear(*w.shape), w.T, b) for w, b in workload.layers()]
    model = nn.Sequential()
    if isinstance(workload, BagOfWords):
        table = torch.from_numpy(workload.table())
        bags = Bags.from_pretrained(table, freeze=False, mode="sum", sparse=True)
        for linear in linears:
            model.extend([nn.Tanh(), linear])
        optimizers = [  # the fused kernel takes no sparse gradients
            torch.optim.Adagrad(bags.parameters(), LEARNING_RATE, eps=EPSILON),
            torch.optim.Adagrad(model.parameters(), LEARNING_RATE, eps=EPSILON, fused=True),
        ]
        return model.insert(0, bags), optimizers
    if isinstance(workload, Transformer):
        blocks = [Block(workload, linears[4 * i :][:4]) for i in range(workload.blocks)]
        ending = nn.LayerNorm(workload.width), linears[-1]
        model.extend([Embeddings(workload.tables()), *blocks, *ending]).to(device)
        settings = {"weight_decay": workload.weight_decay, "fused": True, **adam_options}
        return model, [torch.optim.AdamW(model.parameters(), workload.learning_rate, **settings)]
    if isinstance(workload, Convolutional):
        for weight, bias in workload.filters():
            convolution = filled(nn.Conv2d(*weight.shape[1::-1], 3, padding=1), weight, bias)
            model.extend([convolution, nn.ReLU(inplace=True), nn.MaxPool2d(2)])
        model.extend([nn.Flatten(), linears[0], nn.ReLU(inplace=True), linears[1]])
        model.to(memory_format=torch.channels_last)
    else:
        for linear, relu in zip(linears, workload.relu_after, strict=True):
            model.extend([linear, nn.ReLU(inplace=True)] if relu else [linear])
    model.to(device)
    return model, [torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)]


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *batch):
        return F.cross_entropy(self.model(*batch[:-1]).flatten(0, -2), batch[-1].flatten())


def train(loss_of, optimizers, *batch):
    loss = loss_of(*batch)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss
