"""Activations and losses as layers. Each takes the options of its function."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from dpt.nn.layer import Layer
from dpt.ops import activations, binary_losses, functions, losses
from dpt.tensor.tensor import Tensor, TensorLike


class FunctionLayer(Layer):
    _function: ClassVar[Callable[..., Tensor]]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(
        cls, function: Callable[..., Tensor] | None = None, without: Collection[str] = ()
    ) -> None:
        if function is not None:
            signature = inspect.signature(function)
            options = [p for p in signature.parameters.values() if p.default is not p.empty]
            cls.__signature__ = inspect.Signature([p for p in options if p.name not in without])
            cls._function = staticmethod(function)
            cls.__doc__ = cls.__doc__ or function.__doc__

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__()
        options = self.__signature__.bind(*positional, **keywords)
        options.apply_defaults()
        vars(self).update(options.arguments)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__signature__.parameters}

    def forward(self, *inputs: TensorLike, **named: TensorLike) -> Tensor:
        return type(self)._function(*inputs, **named, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={option!r}" for name, option in self._options().items())


class UnaryLayer(FunctionLayer):
    """Takes all of its function's arguments but the first, also those with no default."""

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__(function)
        if function is not None:
            _, *options = inspect.signature(function).parameters.values()
            cls.__signature__ = inspect.Signature(options)


class ReLU(FunctionLayer, function=activations.relu):
    """The rectified linear unit as a layer: `max(x, 0)`.

    Example:
        >>> nn.ReLU()(dpt.to_tensor([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """


class ReLU6(FunctionLayer, function=activations.relu6):
    """ReLU with a ceiling, as a layer: `min(max(x, 0), 6)`.

    Example:
        >>> nn.ReLU6()(dpt.to_tensor([-1.0, 9.0])).tolist()
        [0.0, 6.0]
    """


class LeakyReLU(FunctionLayer, function=activations.leaky_relu):
    """A layer that gives `x` where it is positive, and `negative_slope * x` elsewhere.

    Example:
        >>> nn.LeakyReLU(0.5)(dpt.to_tensor([-1.0, 2.0])).tolist()
        [-0.5, 2.0]
    """


class ELU(FunctionLayer, function=activations.elu):
    """A layer that gives `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Example:
        >>> nn.ELU()(dpt.to_tensor([-99.0, 2.0])).tolist()
        [-1.0, 2.0]
    """


class SELU(FunctionLayer, function=activations.selu):
    """The scaled exponential linear unit as a layer: `scale * elu(x, alpha)`.

    Example:
        >>> nn.SELU()(dpt.to_tensor([-1.0, 1.0])).numpy().round(3)
        array([-1.111,  1.051], dtype=float32)
    """


class GELU(FunctionLayer, function=activations.gelu):
    """The Gaussian error linear unit as a layer. See `functional.gelu`.

    Example:
        >>> nn.GELU()(dpt.to_tensor([-1.0, 1.0])).numpy().round(3)
        array([-0.159,  0.841], dtype=float32)
    """


class Silu(FunctionLayer, function=activations.silu):
    """The sigmoid linear unit as a layer: `x * sigmoid(x)`.

    Example:
        >>> nn.Silu()(dpt.to_tensor([-1.0, 1.0])).numpy().round(3)
        array([-0.269,  0.731], dtype=float32)
    """


class Swish(FunctionLayer, function=activations.silu):
    """Another name for what `Silu` computes.

    Example:
        >>> nn.Swish()(dpt.to_tensor([0.0, 50.0])).tolist()
        [0.0, 50.0]
    """


class Mish(FunctionLayer, function=activations.mish):
    """The Mish activation as a layer: `x * tanh(softplus(x))`.

    Example:
        >>> nn.Mish()(dpt.to_tensor([-1.0, 1.0])).numpy().round(3)
        array([-0.303,  0.865], dtype=float32)
    """


class Sigmoid(FunctionLayer, function=activations.sigmoid):
    """The logistic function as a layer: `1 / (1 + exp(-x))`.

    Example:
        >>> nn.Sigmoid()(dpt.zeros([1])).tolist()
        [0.5]
    """


class LogSigmoid(FunctionLayer, function=activations.log_sigmoid):
    """`log(sigmoid(x))` as a layer.

    Example:
        >>> nn.LogSigmoid()(dpt.to_tensor([-200.0])).tolist()
        [-200.0]
    """


class Tanh(FunctionLayer, function=functions.tanh):
    """The hyperbolic tangent as a layer.

    Example:
        >>> nn.Tanh()(dpt.to_tensor([0.0, 50.0])).tolist()
        [0.0, 1.0]
    """


class Softplus(FunctionLayer, function=activations.softplus):
    """A smooth ReLU as a layer. See `functional.softplus`.

    Example:
        >>> nn.Softplus()(dpt.to_tensor([0.0, 50.0])).numpy().round(3)
        array([ 0.693, 50.   ], dtype=float32)
    """


class Softsign(FunctionLayer, function=activations.softsign):
    """`x / (1 + abs(x))` as a layer.

    Example:
        >>> nn.Softsign()(dpt.to_tensor([-1.0, 3.0])).tolist()
        [-0.5, 0.75]
    """


class Hardtanh(FunctionLayer, function=activations.hardtanh):
    """A layer that limits its input to the range from `min` to `max`.

    Example:
        >>> nn.Hardtanh()(dpt.to_tensor([-3.0, 0.5])).tolist()
        [-1.0, 0.5]
    """


class Hardsigmoid(FunctionLayer, function=activations.hardsigmoid, without=("slope", "offset")):
    """A piecewise linear sigmoid as a layer: `x / 6 + 0.5`, limited to the range from 0 to 1.

    Example:
        >>> nn.Hardsigmoid()(dpt.to_tensor([-4.0, 0.0, 4.0])).tolist()
        [0.0, 0.5, 1.0]
    """


class Hardswish(FunctionLayer, function=activations.hardswish):
    """`x * relu6(x + 3) / 6` as a layer.

    Example:
        >>> nn.Hardswish()(dpt.to_tensor([0.0, 4.0])).tolist()
        [0.0, 4.0]
    """


class Softmax(FunctionLayer, function=activations.softmax, without=("dtype",)):
    """A layer that turns scores into probabilities, which sum to 1 along `axis`.

    Example:
        >>> nn.Softmax()(dpt.zeros([1, 2])).tolist()
        [[0.5, 0.5]]
    """


class LogSoftmax(FunctionLayer, function=activations.log_softmax, without=("dtype",)):
    """A layer that turns scores into log-probabilities along `axis`.

    Example:
        >>> nn.LogSoftmax()(dpt.zeros([1, 2])).numpy().round(3)
        array([[-0.693, -0.693]], dtype=float32)
    """


class CrossEntropyLoss(FunctionLayer, function=losses.cross_entropy):
    """The cross-entropy of scores, [..., classes], against integer labels, [...].

    Its arguments are those of `functional.cross_entropy`.

    Example:
        >>> print(f"{nn.CrossEntropyLoss()(dpt.zeros([2, 10]), dpt.to_tensor([3, 7])):.3f}")
        2.303
    """


class BCELoss(FunctionLayer, function=binary_losses.binary_cross_entropy):
    """The cross-entropy of probabilities against labels from 0 to 1, in the same shape.

    Its arguments are those of `functional.binary_cross_entropy`.

    Example:
        >>> print(f"{nn.BCELoss()(dpt.to_tensor([0.5]), dpt.ones([1])):.3f}")
        0.693
    """


class BCEWithLogitsLoss(FunctionLayer, function=binary_losses.binary_cross_entropy_with_logits):
    """The cross-entropy of yes-or-no scores against labels from 0 to 1, in the same shape.

    Its arguments are those of `functional.binary_cross_entropy_with_logits`.

    Example:
        >>> print(f"{nn.BCEWithLogitsLoss()(dpt.zeros([4]), dpt.ones([4])):.3f}")
        0.693
    """


class MSELoss(FunctionLayer, function=losses.mse_loss):
    """The squared error between two tensors of one shape: its "mean", its "sum", or "none".

    Example:
        >>> nn.MSELoss()(dpt.to_tensor([1.0, 3.0]), dpt.ones([2])).item()
        2.0
    """


class L1Loss(FunctionLayer, function=losses.l1_loss):
    """The absolute error between two tensors of one shape: its "mean", its "sum", or "none".

    Example:
        >>> nn.L1Loss("none")(dpt.to_tensor([1.0, 3.0]), dpt.ones([2])).tolist()
        [0.0, 2.0]
    """


class SmoothL1Loss(FunctionLayer, function=losses.smooth_l1_loss):
    """Huber's loss between two tensors of one shape. See `functional.smooth_l1_loss`.

    Example:
        >>> nn.SmoothL1Loss("none")(dpt.to_tensor([0.5, 3.0]), dpt.zeros([2])).tolist()
        [0.125, 2.5]
    """


class NLLLoss(FunctionLayer, function=losses.nll_loss):
    """The negative log-likelihood of labels, from log-probabilities. See `functional.nll_loss`.

    Example:
        >>> nn.NLLLoss()(dpt.to_tensor([[-0.5, -1.0]]), dpt.to_tensor([1])).item()
        1.0
    """


class KLDivLoss(FunctionLayer, function=losses.kl_div):
    """The divergence of log-probabilities from probabilities. See `functional.kl_div`.

    Example:
        >>> even = dpt.full([1, 2], 0.5)
        >>> nn.KLDivLoss("batchmean")(even.log(), even).item()
        0.0
    """
