"""What all optimizers share. A subclass is its state and one equation."""

import abc
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from dpt import unique_name
from dpt.ir.op import Type
from dpt.ops.casting import convert, settle
from dpt.ops.creation import full
from dpt.regularizer import L2Decay
from dpt.static.gradients import append_backward
from dpt.static.program import Program, default_main_program, in_dynamic_mode, program_guard
from dpt.tensor import dtypes
from dpt.tensor.dispatch import new_state, overwrite
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.tensor import Firmness, Tensor

WeightDecay: TypeAlias = float | Callable[[Tensor], Tensor] | None
"""A number is the coefficient of an L2Decay."""


class Optimizer(abc.ABC):
    def __init__(
        self,
        learning_rate: float,
        parameters: Iterable[Tensor] | None = None,
        weight_decay: WeightDecay = None,
    ) -> None:
        self._parameters = _checked(parameters)
        self._decay = _decay_of(weight_decay)
        self._slots: dict[tuple[Tensor, str], Tensor] = {}
        # A tensor, so that a compiled step reads it at each run.
        self._rate = Tensor(np.array(_rate_of(learning_rate)), Firmness.NUMBER)
        self._rate._name, self._rate.persistable = unique_name.generate("learning_rate"), True

    @abc.abstractmethod
    def _change(self, parameter: Tensor, gradient: Tensor, rate: Tensor) -> Tensor:
        """What to subtract from the parameter. Updates the optimizer's own state."""

    def _slot(self, parameter: Tensor, name: str, initial: float = 0.0) -> Tensor:
        """State with the parameter's shape, in at least single precision."""
        if (parameter, name) not in self._slots:
            kind = Type(parameter.dims, np.promote_types(parameter.dtype, dtypes.float32))
            self._slots[parameter, name] = new_state(
                Tensor,
                unique_name.generate(f"{parameter.name}_{name}"),
                kind,
                lambda: full(kind.shape, initial, kind.dtype),
            )
            self._slots[parameter, name]._is_optimizer_state = True
        return self._slots[parameter, name]

    def step(self) -> None:
        """Update each trainable parameter that has a gradient."""
        if self._parameters is None or not in_dynamic_mode():
            raise RuntimeError("In a static program, call minimize(loss) and not step().")
        self._apply(_gradients(self._parameters))

    def minimize(
        self,
        loss: Tensor,
        startup_program: Program | None = None,
        parameters: Sequence[Tensor] | None = None,
        no_grad_set: Collection[Tensor] | None = None,
    ) -> tuple[None, list[tuple[Tensor, Tensor]]]:
        """Differentiate `loss`, unless `backward` was called already, and update.

        In a static program this appends the ops that do so. Returns None and the (parameter,
        gradient) pairs.
        """
        chosen = self._parameters if parameters is None else list(parameters)
        if in_dynamic_mode():
            if all(x._get("_grad") is None for x in chosen or ()):
                loss.backward()
            barred = set(no_grad_set or ())
            pairs = _gradients(x for x in chosen or () if x not in barred)
            self._apply(pairs)
        else:
            main = default_main_program()
            with program_guard(main, startup_program), main._recorder.training():
                pairs = append_backward(loss, chosen, no_grad_set)
                self._apply(pairs)
        return None, pairs

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """With `set_to_zero=False`, a parameter is left alone until it next gets a gradient."""
        for parameter in self._parameters or ():
            parameter.clear_grad(set_to_zero)

    def get_lr(self) -> float:
        return float(self._rate)

    def set_lr(self, value: float | Tensor) -> None:
        with mode.using(recorder=mode.recorder if in_dynamic_mode() else None):
            self._rate.set_value(value if isinstance(value, Tensor) else _rate_of(value))

    @no_grad()
    def _apply(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for parameter, gradient in pairs:
            gradient = settle(convert(gradient, np.promote_types(gradient.dtype, dtypes.float32)))
            if decay := getattr(parameter, "regularizer", None) or self._decay:
                gradient = gradient + decay(parameter)
            factor = getattr(parameter, "optimize_attr", {}).get("learning_rate", 1)
            rate = self._rate if factor == 1 else self._rate * factor
            updated = parameter - self._change(parameter, gradient, rate)
            overwrite(parameter, convert(updated, parameter.dtype))


def _gradients(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    trainable = (x for x in dict.fromkeys(parameters) if not x.stop_gradient)
    return [(x, gradient) for x in trainable if (gradient := x.grad) is not None]


def _checked(parameters: Iterable[Tensor] | None) -> list[Tensor] | None:
    if parameters is None:
        if in_dynamic_mode():
            raise ValueError("An optimizer needs parameters=, such as model.parameters().")
        return None
    if isinstance(parameters, Tensor):
        raise TypeError("parameters must be a list of tensors; wrap a single one in [...].")
    listed = list(parameters)
    if not listed or not all(isinstance(x, Tensor) and x.is_leaf for x in listed):
        raise ValueError(
            "parameters must be a non-empty list of leaf tensors, such as model.parameters(). "
            "Layers kept in a plain list are not found; use nn.LayerList."
        )
    for parameter in listed:
        parameter.persistable = True
    return list(dict.fromkeys(listed))


def _decay_of(decay: WeightDecay) -> Callable[[Tensor], Tensor] | None:
    if decay is None or callable(decay):
        return decay
    return L2Decay(non_negative("weight_decay", decay)) if decay else None


def _rate_of(number: float) -> float:
    return non_negative("The learning rate", number)


def non_negative(name: str, number: float) -> float:
    if not hasattr(number, "__float__"):
        raise TypeError(
            f"{name} must be a number, not {type(number).__name__}. "
            "Pass the parameters by keyword: parameters=model.parameters()."
        )
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {number}.")
    return float(number)
