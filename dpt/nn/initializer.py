"""First values for parameters. A weight matrix is (inputs, outputs)."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.ir.op import DType
from dpt.ops.creation import full, to_tensor
from dpt.ops.logic import where
from dpt.ops.random import randn, uniform
from dpt.tensor.tensor import Tensor
from dpt.tensor.views import writes

__all__ = [
    "Assign",
    "Constant",
    "Initializer",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "calculate_gain",
]

Sizes = tuple[int, ...]


class Initializer(abc.ABC):
    @abc.abstractmethod
    def _values(self, shape: Sizes, dtype: DType) -> Tensor: ...

    @writes("param", returns_it=False)
    def __call__(self, param: Tensor) -> None:
        """Give an existing parameter new values."""
        param.set_value(self._values(tuple(param.shape), param.dtype))


@dataclass
class Constant(Initializer):
    value: float = 0.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return full(shape, self.value, dtype)


@dataclass
class Assign(Initializer):
    value: Any

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        array = np.asarray(self.value)
        if array.shape != shape and (array.ndim > 1 or array.size != math.prod(shape)):
            raise ValueError(
                f"Assign has values of shape {list(array.shape)} for a parameter of {list(shape)}."
            )
        return to_tensor(array.reshape(shape), dtype)


@dataclass
class Uniform(Initializer):
    low: float = -1.0
    high: float = 1.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return uniform(shape, dtype, self.low, self.high)


@dataclass
class Normal(Initializer):
    mean: float = 0.0
    std: float = 1.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return randn(shape, dtype) * self.std + self.mean


@dataclass
class TruncatedNormal(Initializer):
    """Within two standard deviations of the mean."""

    mean: float = 0.0
    std: float = 1.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        noise = uniform(shape, dtype, -2, 2)
        for _ in range(4):  # all four draws are refused for about one element in 200,000
            candidate = randn(shape, dtype)
            noise = where(candidate.abs() <= 2, candidate, noise)
        return noise * self.std + self.mean


@dataclass
class _Xavier(Initializer):
    fan_in: int | None = None
    fan_out: int | None = None

    def _std(self, shape: Sizes) -> float:
        fan_in, fan_out = _fans(shape)
        return math.sqrt(2 / ((self.fan_in or fan_in) + (self.fan_out or fan_out)))


@dataclass
class _Kaiming(Initializer):
    fan_in: int | None = None
    negative_slope: float = 0.0
    nonlinearity: str = "relu"

    def _std(self, shape: Sizes) -> float:
        gain = calculate_gain(self.nonlinearity, self.negative_slope)
        return gain / math.sqrt(self.fan_in or _fans(shape)[0])


class XavierNormal(_Xavier):
    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return randn(shape, dtype) * self._std(shape)


class XavierUniform(_Xavier):
    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return uniform(shape, dtype) * (math.sqrt(3) * self._std(shape))


class KaimingNormal(_Kaiming):
    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return randn(shape, dtype) * self._std(shape)


class KaimingUniform(_Kaiming):
    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return uniform(shape, dtype) * (math.sqrt(3) * self._std(shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's spread that makes up for the activation after it."""
    gains = {
        **dict.fromkeys(["linear", "conv1d", "conv2d", "sigmoid"], 1.0),
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2)),
        "selu": 3 / 4,
    }
    if nonlinearity not in gains:
        raise ValueError(f"Unknown nonlinearity {nonlinearity!r}; choose from {list(gains)}.")
    return gains[nonlinearity]


def _fans(shape: Sizes) -> tuple[int, int]:
    if len(shape) <= 2:
        return (max(shape[0], 1), max(shape[-1], 1)) if shape else (1, 1)
    window = math.prod(shape[2:])  # a filter is (outputs, inputs, ...)
    return shape[1] * window, shape[0] * window
