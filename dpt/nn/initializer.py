"""First values for parameters. A weight matrix is (inputs, outputs)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpt.ir.op import DType
from dpt.ops.casting import convert
from dpt.ops.creation import full, to_tensor
from dpt.ops.logic import where
from dpt.ops.random import randn, uniform
from dpt.ops.svd import svd
from dpt.tensor import dtypes
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.tensor import Parameter, Tensor
from dpt.tensor.views import writes

__all__ = [
    "Assign",
    "Bilinear",
    "Constant",
    "Dirac",
    "Initializer",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Orthogonal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "calculate_gain",
    "set_global_initializer",
]

Sizes = tuple[int, ...]


class Initializer:
    """The base class of initializers. Pass one as a `weight_attr`, or call it on a parameter.

    A subclass defines `forward`.

    Example:
        >>> class Eye(nn.initializer.Initializer):
        ...     def forward(self, param):
        ...         param.set_value(dpt.eye(*param.shape))
        >>> nn.Linear(2, 2, weight_attr=Eye()).weight.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    @writes("param", returns_it=False)
    def __call__(self, param: Tensor) -> None:
        """Give an existing parameter new values."""
        with no_grad():
            _require_written(self, self.forward(param), param)  # type: ignore[func-returns-value]

    def forward(self, param: Tensor) -> None:
        """Write the values into `param`, as with its `set_value`."""
        param.set_value(self._values(tuple(param.shape), param.dtype))

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(self, param).")

    def _first_values(self, name: str, shape: Sizes, dtype: DType) -> Tensor:
        """For a parameter that does not exist yet. A user's subclass is given a stand-in."""
        kind = type(self)
        if (kind.__call__, kind.forward) == (Initializer.__call__, Initializer.forward):
            return self._values(shape, dtype)
        stand_in = Parameter(full(shape, 0, dtype)._data)
        stand_in._name = (
            f"{name}.initial" if mode.recorder else name
        )  # a program's names are unique
        _require_written(self, self(stand_in), stand_in)
        return stand_in


def _require_written(initializer: Initializer, returned: object, param: Tensor) -> None:
    if hasattr(returned, "shape") and not param._was_overwritten:
        raise TypeError(
            f"{type(initializer).__name__} returned values, but an initializer must write them: "
            "param.set_value(values)."
        )


@dataclass
class Constant(Initializer):
    """Gives every element one `value`."""

    value: float = 0.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return full(shape, self.value, dtype)


@dataclass
class Assign(Initializer):
    """Gives a copy of `value`, which has the parameter's shape or is flat."""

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
    """Draws evenly from `low` to `high`."""

    low: float = -1.0
    high: float = 1.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return uniform(shape, dtype, self.low, self.high)


@dataclass
class Normal(Initializer):
    """Draws from the normal distribution of this `mean` and `std`."""

    mean: float = 0.0
    std: float = 1.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return randn(shape, dtype) * self.std + self.mean


@dataclass
class TruncatedNormal(Initializer):
    """Draws from a normal distribution of that `mean` and `std`, within two `std` of the mean."""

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
    """Draws normally, with a variance of `2 / (fan_in + fan_out)`.

    Args:
        fan_in: The number of inputs to an output; by default it is taken from the shape.
        fan_out: Likewise the number of outputs of an input.
    """

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return randn(shape, dtype) * self._std(shape)


class XavierUniform(_Xavier):
    """Draws evenly, with a variance of `2 / (fan_in + fan_out)`. It is the default for weights.

    Args:
        fan_in: The number of inputs to an output; by default it is taken from the shape.
        fan_out: Likewise the number of outputs of an input.
    """

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return uniform(shape, dtype) * (math.sqrt(3) * self._std(shape))


class KaimingNormal(_Kaiming):
    """Draws normally, with a variance of `gain ** 2 / fan_in`.

    Args:
        fan_in: The number of inputs to an output; by default it is taken from the shape.
        negative_slope: That of the activation, if it is "leaky_relu".
        nonlinearity: The activation after the layer, which sets the gain. See `calculate_gain`.
    """

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return randn(shape, dtype) * self._std(shape)


class KaimingUniform(_Kaiming):
    """Draws evenly, with a variance of `gain ** 2 / fan_in`.

    Args:
        fan_in: The number of inputs to an output; by default it is taken from the shape.
        negative_slope: That of the activation, if it is "leaky_relu".
        nonlinearity: The activation after the layer, which sets the gain. See `calculate_gain`.
    """

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        return uniform(shape, dtype) * (math.sqrt(3) * self._std(shape))


@dataclass
class Orthogonal(Initializer):
    """A random matrix with orthonormal rows, or columns if those are fewer.

    The first axis counts the rows, and the others together the columns.

    Args:
        gain: A factor on the result.

    Example:
        >>> weight = nn.Linear(5, 3, nn.initializer.Orthogonal()).weight
        >>> bool(dpt.allclose(weight.T @ weight, dpt.eye(3), atol=1e-6))
        True
    """

    gain: float = 1.0

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        if len(shape) < 2:
            raise ValueError(f"Orthogonal needs at least 2 axes, but the shape is {list(shape)}.")
        # The orthogonal matrix that is nearest to a Gaussian one is uniformly distributed.
        u, _, vh = svd(randn([shape[0], math.prod(shape[1:])], dtypes.float64))
        return convert((u @ vh).reshape(shape) * self.gain, dtype)


@dataclass
class Dirac(Initializer):
    """Filters, `[outputs, inputs, *kernel]`, with which a convolution passes its channels through.

    Args:
        groups: The convolution's.

    Example:
        >>> nn.Conv1D(1, 1, 3, weight_attr=nn.initializer.Dirac()).weight.tolist()
        [[[0.0, 1.0, 0.0]]]
    """

    groups: int = 1

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        if len(shape) < 3 or self.groups < 1 or shape[0] % self.groups:
            raise ValueError(
                f"Dirac needs filters of [outputs, inputs, *kernel] whose outputs form "
                f"{self.groups} groups, but the shape is {list(shape)}."
            )
        passing = np.tile(np.eye(shape[0] // self.groups, shape[1]), (self.groups, 1))
        filters = np.zeros(shape)
        centre: list[Any] = [..., *(size // 2 for size in shape[2:])]
        filters[tuple(centre)] = passing
        return to_tensor(filters, dtype)


class Bilinear(Initializer):
    """Filters with which a transposed convolution, of one group a channel, enlarges bilinearly.

    For a factor `f`, take a stride of `f` and a square kernel of size `2 * f - f % 2`.

    Example:
        >>> filters = dpt.zeros([1, 1, 4, 4])
        >>> nn.initializer.Bilinear()(filters)
        >>> filters[0, 0, 1].tolist()
        [0.1875, 0.5625, 0.5625, 0.1875]
    """

    def _values(self, shape: Sizes, dtype: DType) -> Tensor:
        if len(shape) != 4 or shape[2] != shape[3]:
            raise ValueError(f"Bilinear needs 4 axes, the last two equal, not {list(shape)}.")
        factor = math.ceil(shape[3] / 2)
        tent = 1 - abs(np.arange(shape[3]) - (2 * factor - 1 - factor % 2) / 2) / factor
        return to_tensor(np.broadcast_to(np.outer(tent, tent), shape), dtype)


_global: dict[bool, Initializer | None] = {}
"""By whether a parameter is a bias."""


def set_global_initializer(
    weight_init: Initializer | None, bias_init: Initializer | None = None
) -> None:
    """Replace the default initializers of all layers that are built from now on, norms included.

    One that is given in a `weight_attr` or a `bias_attr` still counts.

    Args:
        weight_init: For weights, or None for each layer's own.
        bias_init: Likewise for biases.
    """
    for given in (weight_init, bias_init):
        if not isinstance(given, Initializer | None):
            raise TypeError(f"Expected an initializer, such as Normal(), or None, not {given!r}.")
    _global.update({False: weight_init, True: bias_init})


def chosen(given: Initializer | None, default: Initializer | None, is_bias: bool) -> Initializer:
    found = given or _global.get(is_bias) or default or (Constant() if is_bias else XavierUniform())
    if not isinstance(found, Initializer):
        raise TypeError(f"Expected an initializer, such as Normal(), not {found!r}.")
    return found


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's spread that makes up for the activation after it."""
    gains = {
        **dict.fromkeys(["linear", "sigmoid"], 1.0),
        **{f"conv{n}d{kind}": 1.0 for n in (1, 2, 3) for kind in ("", "_transpose")},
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
