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
            cls.__doc__ = function.__doc__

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


class ReLU(FunctionLayer, function=activations.relu): ...


class ReLU6(FunctionLayer, function=activations.relu6): ...


class LeakyReLU(FunctionLayer, function=activations.leaky_relu): ...


class ELU(FunctionLayer, function=activations.elu): ...


class SELU(FunctionLayer, function=activations.selu): ...


class GELU(FunctionLayer, function=activations.gelu): ...


class Silu(FunctionLayer, function=activations.silu): ...


class Swish(FunctionLayer, function=activations.silu): ...


class Mish(FunctionLayer, function=activations.mish): ...


class Sigmoid(FunctionLayer, function=activations.sigmoid): ...


class LogSigmoid(FunctionLayer, function=activations.log_sigmoid): ...


class Tanh(FunctionLayer, function=functions.tanh): ...


class Softplus(FunctionLayer, function=activations.softplus): ...


class Softsign(FunctionLayer, function=activations.softsign): ...


class Hardtanh(FunctionLayer, function=activations.hardtanh): ...


class Hardsigmoid(FunctionLayer, function=activations.hardsigmoid, without=("slope", "offset")): ...


class Hardswish(FunctionLayer, function=activations.hardswish): ...


class Softmax(FunctionLayer, function=activations.softmax, without=("dtype",)): ...


class LogSoftmax(FunctionLayer, function=activations.log_softmax, without=("dtype",)): ...


class CrossEntropyLoss(FunctionLayer, function=losses.cross_entropy): ...


class BCELoss(FunctionLayer, function=binary_losses.binary_cross_entropy): ...


class BCEWithLogitsLoss(FunctionLayer, function=binary_losses.binary_cross_entropy_with_logits): ...


class MSELoss(FunctionLayer, function=losses.mse_loss): ...


class L1Loss(FunctionLayer, function=losses.l1_loss): ...


class SmoothL1Loss(FunctionLayer, function=losses.smooth_l1_loss): ...


class NLLLoss(FunctionLayer, function=losses.nll_loss): ...


class KLDivLoss(FunctionLayer, function=losses.kl_div): ...
