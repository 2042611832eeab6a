"""The published architectures and their optimizers in PyTorch, each with its fastest settings."""

import torch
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
from torch import nn
from workloads import LEARNING_RATE, MOMENTUM


def normalized(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        inner = inputs * expansion
        layers = [*normalized(inputs, inner, 1), nn.ReLU6(True)] if expansion > 1 else []
        layers += [*normalized(inner, inner, 3, stride, inner), nn.ReLU6(True)]
        self.body = nn.Sequential(*layers, *normalized(inner, outputs, 1))
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + self.body(x) if self.is_residual else self.body(x)


def mobilenet():
    layers, inputs = [*normalized(3, 32, 3, 2), nn.ReLU6(True)], 32
    for expansion, outputs, blocks, stride in INVERTED_RESIDUALS:
        for i in range(blocks):
            layers.append(InvertedResidual(inputs, outputs, 1 if i else stride, expansion))
            inputs = outputs
    layers += [*normalized(inputs, 1280, 1), nn.ReLU6(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(1280, 1000))


class Residual(nn.Module):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        if width == outputs:
            layers = [*normalized(inputs, width, 3, stride), nn.ReLU(True)]
            layers += normalized(width, outputs, 3)
        else:
            layers = [*normalized(inputs, width, 1), nn.ReLU(True)]
            layers += [*normalized(width, width, 3, stride), nn.ReLU(True)]
            layers += normalized(width, outputs, 1)
        self.body = nn.Sequential(*layers)
        shortcut = normalized(inputs, outputs, 1, stride) if inputs != outputs else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(name):
    layers, inputs = [*normalized(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate(RESNET_BLOCKS[name]):
        width = 64 << stage
        outputs = width if name == "resnet18" else 4 * width
        for i in range(blocks):
            layers.append(Residual(inputs, width, outputs, 2 if stage and not i else 1))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class WordPredictor(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.words = nn.Embedding(workload.words, workload.width)
        self.lstm = nn.LSTM(workload.width, workload.width, workload.layers, batch_first=True)
        self.head = nn.Linear(workload.width, workload.words)

    def forward(self, ids):
        return self.head(self.lstm(self.words(ids))[0])


class Logits(nn.Module):
    def __init__(self, workload):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(**workload.config, use_cache=False)
        if isinstance(workload, LanguageModel):
            self.inner = transformers.AutoModelForCausalLM.from_config(config)
        else:
            self.inner = transformers.AutoModelForSequenceClassification.from_config(config)

    def forward(self, ids, mask=None):
        return self.inner(ids, attention_mask=mask).logits


@torch.no_grad()
def filled(model):
    """A model of `transformers` has its weights by name, and any other in order."""
    is_named = isinstance(model, Logits)
    parameters = dict((model.inner if is_named else model).named_parameters())
    weights = {name: x for name, x in parameters.items() if x.ndim > 1}
    for i, (name, weight) in enumerate(weights.items()):
        weight.copy_(torch.from_numpy(initial(name if is_named else i, tuple(weight.shape))))
    for name in filter(lambda name: "bias" in name, parameters):
        parameters[name].zero_()
    return model


def build(workload, device="cpu", **adam_options):
    """The model, and its optimizers."""
    if isinstance(workload, ImageClassifier):
        name = workload.name
        model = filled(mobilenet() if name == "mobilenet" else resnet(name))
        model.to(device, memory_format=torch.channels_last)
        return model, [torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)]
    kind = WordPredictor if isinstance(workload, Recurrent) else Logits
    model = filled(kind(workload)).to(device).train()
    settings = {"weight_decay": WEIGHT_DECAY, "fused": True, **adam_options}
    optimizer = torch.optim.AdamW(model.parameters(), ADAM_RATE, **settings)

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), LARGEST_NORM, foreach=True)

    optimizer.register_step_pre_hook(clip)
    return model, [optimizer]
