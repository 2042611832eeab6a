"""Residual networks, as `transformers` and `timm` describe and store them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

import dpt
from dpt import Tensor, nn
from dpt.checkpoint.writing import Elements
from dpt.inference import ModelError
from dpt.models.config import (
    MOST_LAYERS,
    SIZE,
    Flag,
    Off,
    Settings,
    Size,
    list_of,
    one_of,
    parse,
    whole,
)
from dpt.models.parts import ACTIVATIONS, BLANK, Activation, linear
from dpt.models.pretrained import FEATURES, IMAGES, PretrainedModel
from dpt.nn import functional as F

_MOST_STAGES = 8


@dataclass(frozen=True)
class ResNetConfig:
    num_channels: Size = 3
    embedding_size: Size = 64
    hidden_sizes: Annotated[Sequence[int], list_of(SIZE, _MOST_STAGES)] = (256, 512, 1024, 2048)
    depths: Annotated[
        Sequence[int], list_of(whole(1, MOST_LAYERS // _MOST_STAGES), _MOST_STAGES)
    ] = (3, 4, 6, 3)
    layer_type: Annotated[str, one_of("basic", "bottleneck")] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: Flag = False
    downsample_in_bottleneck: Flag = False

    def __post_init__(self) -> None:
        if len(self.depths) != len(self.hidden_sizes) or min(self.hidden_sizes) < 4:
            raise ModelError(
                "The config needs a depth for each of its hidden_sizes, all 4 or more."
            )


@dataclass(frozen=True)
class Variant:
    """What one of timm's names stands for."""

    depths: tuple[int, ...]
    layer_type: str = "bottleneck"
    groups: int = 1
    widening: int = 1
    """The factor on a bottleneck's inner width."""


_TIMM_VARIANTS = {
    "resnet18": Variant((2, 2, 2, 2), "basic"),
    "resnet34": Variant((3, 4, 6, 3), "basic"),
    "resnet26": Variant((2, 2, 2, 2)),
    "resnet50": Variant((3, 4, 6, 3)),
    "resnet101": Variant((3, 4, 23, 3)),
    "resnet152": Variant((3, 8, 36, 3)),
    "wide_resnet50_2": Variant((3, 4, 6, 3), widening=2),
    "wide_resnet101_2": Variant((3, 4, 23, 3), widening=2),
    "resnext50_32x4d": Variant((3, 4, 6, 3), groups=32, widening=2),
    "resnext101_32x8d": Variant((3, 4, 23, 3), groups=32, widening=4),
}


@dataclass(frozen=True)
class TimmConfig:
    architecture: Annotated[str, one_of(*_TIMM_VARIANTS)] = ""
    global_pool: Annotated[str, one_of("avg")] = "avg"
    model_args: Off = None


class ConvNorm(nn.Layer):
    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2D(
            inputs,
            outputs,
            size,
            stride,
            size // 2,
            groups=groups,
            weight_attr=BLANK,
            bias_attr=False,
        )
        self.norm = nn.BatchNorm2D(outputs)

    def forward(self, x: Any) -> Tensor:
        return self.norm(self.conv(x))


class Block(nn.Layer):
    def __init__(
        self, config: ResNetConfig, variant: Variant, inputs: int, outputs: int, stride: int
    ) -> None:
        super().__init__()
        if config.layer_type == "basic":
            layers = [ConvNorm(inputs, outputs, 3, stride), ConvNorm(outputs, outputs, 3)]
        else:
            inner = outputs // 4 * variant.widening
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            layers = [
                ConvNorm(inputs, inner, 1, first),
                ConvNorm(inner, inner, 3, second, variant.groups),
                ConvNorm(inner, outputs, 1),
            ]
        self.layers, self.activation = nn.LayerList(layers), config.hidden_act
        keeps_shape = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else ConvNorm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.layers
        y = x
        for layer in inner:
            y = F.relu(layer(y))  # hidden_act is only for a block's result
        return ACTIVATIONS[self.activation](last(y) + self.shortcut(x))


class Backbone(nn.Layer):
    def __init__(self, config: ResNetConfig, variant: Variant) -> None:
        super().__init__()
        self.stem = ConvNorm(config.num_channels, config.embedding_size, 7, stride=2)
        self.activation, self.pool = config.hidden_act, nn.MaxPool2D(3, 2, padding=1)
        stages, inputs = list[nn.Layer](), config.embedding_size
        for width, depth in zip(config.hidden_sizes, config.depths, strict=True):
            stride = 2 if stages or config.downsample_in_first_stage else 1
            first = Block(config, variant, inputs, width, stride)
            others = (Block(config, variant, width, width, 1) for _ in range(depth - 1))
            stages.append(nn.Sequential(first, *others))
            inputs = width
        self.stages = nn.Sequential(*stages)

    def forward(self, images: Any) -> Tensor:
        return self.stages(self.pool(ACTIVATIONS[self.activation](self.stem(images))))


class ResNet(PretrainedModel):
    _architectures: ClassVar[Mapping[str, str]] = {
        FEATURES: "ResNetModel",
        IMAGES: "ResNetForImageClassification",
    }
    _config_class: ClassVar[type] = ResNetConfig
    _prefix = "resnet."
    _unused_keys = r"num_batches_tracked$"
    _keys: ClassVar[Mapping[str, str]] = {
        "base.stem.conv": "*embedder.embedder.convolution",
        "base.stem.norm": "*embedder.embedder.normalization",
        "base.stages.#.#.layers.#.conv": "*encoder.stages.#.layers.#.layer.#.convolution",
        "base.stages.#.#.layers.#.norm": "*encoder.stages.#.layers.#.layer.#.normalization",
        "base.stages.#.#.shortcut.conv": "*encoder.stages.#.layers.#.shortcut.convolution",
        "base.stages.#.#.shortcut.norm": "*encoder.stages.#.layers.#.shortcut.normalization",
        "classifier": "classifier.1",
    }

    def __init__(self, settings: Settings, task: str, num_labels: int) -> None:
        super().__init__(settings, task, num_labels)
        config, variant = self._read(settings)
        self.base = Backbone(config, variant)
        if task == IMAGES:
            self.classifier = linear(config.hidden_sizes[-1], num_labels)

    def _blocks(self) -> list[nn.Layer]:
        return [layer for layer in self.base.sublayers() if isinstance(layer, Block)]

    def forward(self, pixel_values: Any) -> Tensor:
        features = self.base(pixel_values)
        return self.classifier(features.mean([2, 3])) if self.task == IMAGES else features

    def _read(self, settings: Settings) -> tuple[ResNetConfig, Variant]:
        config = parse(ResNetConfig, settings)
        return config, Variant(tuple(config.depths), config.layer_type)

    def _first_values(self, path: str, weight: Tensor) -> Tensor:
        if weight.ndim < 4:
            return super()._first_values(path, weight)
        outputs, _, *window = weight.shape
        return dpt.randn(weight.shape, weight.dtype) * math.sqrt(2 / (outputs * math.prod(window)))

    def _export(self) -> dict[str, Elements]:
        """With PyTorch's count of batches, which plays no part but is missed if it is absent."""
        arrays = super()._export()
        norms = [key.removesuffix("running_mean") for key in arrays if key.endswith("running_mean")]
        count = Elements.of(np.zeros((), np.int64))
        return arrays | {f"{norm}num_batches_tracked": count for norm in norms}


class TimmResNet(ResNet):
    _architectures: ClassVar[Mapping[str, str]] = {
        FEATURES: "TimmWrapperModel",
        IMAGES: "TimmWrapperForImageClassification",
    }
    _config_class = TimmConfig
    _prefix = "timm_model."  # if `transformers` saved it
    _keys: ClassVar[Mapping[str, str]] = {
        "base.stem.conv": "*conv1",
        "base.stem.norm": "*bn1",
        "base.stages.#.#.layers.#.conv": "*layer#.#.conv#",
        "base.stages.#.#.layers.#.norm": "*layer#.#.bn#",
        "base.stages.#.#.shortcut.conv": "*layer#.#.downsample.0",
        "base.stages.#.#.shortcut.norm": "*layer#.#.downsample.1",
        "classifier": "*fc",
    }

    def __init__(self, settings: Settings, task: str, num_labels: int) -> None:
        super().__init__(settings, task, num_labels)
        count = num_labels if task == IMAGES else 0
        if self.config.get("num_classes", 1000) != count:
            self.config.pop("label_names", None)
        self.config["num_classes"] = count
        if isinstance(recipe := self.config.get("pretrained_cfg"), dict):
            self.config["pretrained_cfg"] = recipe | {"num_classes": count}

    def _read(self, settings: Settings) -> tuple[ResNetConfig, Variant]:
        variant = _TIMM_VARIANTS[parse(TimmConfig, settings).architecture]
        first = 64 if variant.layer_type == "basic" else 256
        widths = [first * 2**stage for stage in range(4)]
        return ResNetConfig(3, 64, widths, variant.depths, variant.layer_type), variant

    def _key_of(self, path: str, has_prefix: bool | None = None) -> str | None:
        """timm counts stages, and a block's layers, from 1."""
        path = re.sub(r"(?<=stages\.|layers\.)\d+", lambda number: str(int(number[0]) + 1), path)
        return super()._key_of(path, bool(has_prefix))
