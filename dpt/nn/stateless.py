"""Activations and losses as layers. Each takes the options of its function."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from dpt.nn.layer import Layer
from dpt.ops import activations, binary_losses, functions, losses
from dpt.tensor.tensor import Tensor, TensorLike


class _FunctionLayer(Layer):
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


class ReLU(_FunctionLayer, function=activations.relu): ...


class ReLU6(_FunctionLayer, function=activations.relu6): ...


class LeakyReLU(_FunctionLayer, function=activations.leaky_relu): ...


class ELU(_FunctionLayer, function=activations.elu): ...


class SELU(_FunctionLayer, function=activations.selu): ...


class GELU(_FunctionLayer, function=activations.gelu): ...


class Silu(_FunctionLayer, function=activations.silu): ...


class Swish(_FunctionLayer, function=activations.silu): ...


class Mish(_FunctionLayer, function=activations.mish): ...


class Sigmoid(_FunctionLayer, function=activations.sigmoid): ...


class LogSigmoid(_FunctionLayer, function=activations.log_sigmoid): ...


class Tanh(_FunctionLayer, function=functions.tanh): ...


class Softplus(_FunctionLayer, function=activations.softplus): ...


class Softsign(_FunctionLayer, function=activations.softsign): ...


class Hardtanh(_FunctionLayer, function=activations.hardtanh): ...


class Hardsigmoid(
    _FunctionLayer, function=activations.hardsigmoid, without=("slope", "offset")
): ...


class Hardswish(_FunctionLayer, function=activations.hardswish): ...


class Softmax(_FunctionLayer, function=activations.softmax, without=("dtype",)): ...


class LogSoftmax(_FunctionLayer, function=activations.log_softmax, without=("dtype",)): ...


class CrossEntropyLoss(_FunctionLayer, function=losses.cross_entropy): ...


class BCELoss(_FunctionLayer, function=binary_losses.binary_cross_entropy): ...


class BCEWithLogitsLoss(
    _FunctionLayer, function=binary_losses.binary_cross_entropy_with_logits
): ...


class MSELoss(_FunctionLayer, function=losses.mse_loss): ...


class L1Loss(_FunctionLayer, function=losses.l1_loss): ...


class SmoothL1Loss(_FunctionLayer, function=losses.smooth_l1_loss): ...
