"""The published architectures and their optimizers in dpt."""

from architectures import (
    ADAM_RATE,
    INVERTED_RESIDUALS,
    LARGEST_NORM,
    RESNET_BLOCKS,
    WEIGHT_DECAY,
    ImageClassifier,
    LanguageModel,
    Recurrent,
    initial,
)
from workloads import LEARNING_RATE, MOMENTUM

import dpt
from dpt import nn
from dpt.nn import functional as F


def normalized(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2D(inputs, outputs, size, stride, size // 2, 1, groups, bias_attr=False)
    return [convolution, nn.BatchNorm2D(outputs)]


class InvertedResidual(nn.Layer):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        inner = inputs * expansion
        layers = [*normalized(inputs, inner, 1), nn.ReLU6()] if expansion > 1 else []
        layers += [*normalized(inner, inner, 3, stride, inner), nn.ReLU6()]
        self.body = nn.Sequential(*layers, *normalized(inner, outputs, 1))
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + self.body(x) if self.is_residual else self.body(x)


def mobilenet():
    layers, inputs = [*normalized(3, 32, 3, 2), nn.ReLU6()], 32
    for expansion, outputs, blocks, stride in INVERTED_RESIDUALS:
        for i in range(blocks):
            layers.append(InvertedResidual(inputs, outputs, 1 if i else stride, expansion))
            inputs = outputs
    layers += [*normalized(inputs, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2D(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(1280, 1000))


class Residual(nn.Layer):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        if width == outputs:
            layers = [*normalized(inputs, width, 3, stride), nn.ReLU()]
            layers += normalized(width, outputs, 3)
        else:
            layers = [*normalized(inputs, width, 1), nn.ReLU()]
            layers += [*normalized(width, width, 3, stride), nn.ReLU()]
            layers += normalized(width, outputs, 1)
        self.body = nn.Sequential(*layers)
        shortcut = normalized(inputs, outputs, 1, stride) if inputs != outputs else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def resnet(name):
    layers, inputs = [*normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2D(3, 2, 1)], 64
    for stage, blocks in enumerate(RESNET_BLOCKS[name]):
        width = 64 << stage
        outputs = width if name == "resnet18" else 4 * width
        for i in range(blocks):
            layers.append(Residual(inputs, width, outputs, 2 if stage and not i else 1))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(inputs, 1000))


class WordPredictor(nn.Layer):
    def __init__(self, workload):
        super().__init__()
        self.words = nn.Embedding(workload.words, workload.width)
        self.lstm = nn.LSTM(workload.width, workload.width, workload.layers)
        self.head = nn.Linear(workload.width, workload.words)

    def forward(self, ids):
        return self.head(self.lstm(self.words(ids))[0])


def filled_in_order(model):
    linears = {id(x.weight) for x in model.sublayers() if isinstance(x, nn.Linear)}
    for i, weight in enumerate(x for x in model.parameters() if x.ndim > 1):
        is_turned = id(weight) in linears
        values = initial(i, tuple(weight.shape[::-1] if is_turned else weight.shape))
        weight.set_value(values.T if is_turned else values)
    for name, bias in model.named_parameters():
        if "bias" in name:
            bias.set_value(dpt.zeros_like(bias))
    return model


def filled_by_name(model):
    for key, _, _, weight, is_turned in model._slots():
        if weight.ndim > 1:
            values = initial(key, tuple(weight.shape[::-1] if is_turned else weight.shape))
            weight.set_value(values.T if is_turned else values)
    return model


def build(workload):
    if isinstance(workload, ImageClassifier):
        name = workload.name
        model = filled_in_order(mobilenet() if name == "mobilenet" else resnet(name))
        return model, dpt.optimizer.Momentum(LEARNING_RATE, MOMENTUM, model.parameters())
    if isinstance(workload, Recurrent):
        model = filled_in_order(WordPredictor(workload))
    elif isinstance(workload, LanguageModel):
        model = filled_by_name(dpt.models.from_config(workload.config, task="text-generation"))
    else:
        model = filled_by_name(dpt.models.from_config(workload.config, num_labels=2))
    model.train()
    settings = {"weight_decay": WEIGHT_DECAY, "grad_clip": nn.ClipGradByGlobalNorm(LARGEST_NORM)}
    return model, dpt.optimizer.AdamW(ADAM_RATE, parameters=model.parameters(), **settings)
