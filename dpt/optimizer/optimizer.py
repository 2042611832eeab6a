"""What all optimizers share. A subclass is its options and one equation."""

import abc
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from dpt import unique_name
from dpt.ir.roles import Role
from dpt.ops.row_gradients import settled, split
from dpt.optimizer import slots
from dpt.optimizer.scheduler import LRScheduler, run_time_number
from dpt.optimizer.settings import Checks, Parameters, checked, groups_of, non_negative
from dpt.optimizer.update import Options, Update
from dpt.regularizer import L2Decay
from dpt.runtime.debugging import hooks
from dpt.static.gradients import append_backward
from dpt.static.program import Program, default_main_program, in_dynamic_mode, program_guard
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.registry import register
from dpt.tensor.tensor import Tensor


class Optimizer(abc.ABC):
    """The base class of optimizers. They all take these arguments.

    Args:
        learning_rate: A number, or a schedule of `dpt.optimizer.lr`.
        parameters: What to train, as from `model.parameters()`; or a list of dicts, each with
            "params" and the options that differ for them. A static program needs none.
        weight_decay: A regularizer, whose result is added to each gradient. A number is an
            `L2Decay`.
        grad_clip: A clipping such as `nn.ClipGradByGlobalNorm`, which comes before the decay.
    """

    _checks: ClassVar[Checks] = {}
    """For the subclass's options that are not simply numbers of at least 0."""

    def __init__(
        self, learning_rate: float | LRScheduler, parameters: Parameters, **options: Any
    ) -> None:
        """`options` has what the equation reads, and may have `weight_decay` and `grad_clip`."""
        # First, since parameters in the rate's place would make the other errors mislead.
        rate = learning_rate if isinstance(learning_rate, LRScheduler) else _rate_of(learning_rate)
        self._defaults = checked(options, self._checks)
        self._groups = groups_of(parameters, self._defaults, self._checks)
        self._parameters = [x for group in self._groups for x in group["params"]] or None
        self._slots: dict[tuple[Tensor, str], Tensor] = {}
        self._name = unique_name.generate(type(self).__name__.lower())
        register(self)  # so that a Checkpointer notices when it replaces the one that is saved
        if isinstance(rate, LRScheduler):
            self._schedule: LRScheduler | None = rate
            self._rate = rate._rate
        else:
            self._schedule = None
            self._rate = run_time_number("learning_rate", rate, Role.HYPERPARAMETER)

    @abc.abstractmethod
    def _change(self, update: Update, options: Options) -> Tensor:
        """What to subtract from the parameter. Updates the optimizer's own state."""

    def _skips_unused_rows(self, parameter: Tensor, options: Options) -> bool:
        """Whether rows that a sparse gradient lacks stay as they are, along with their state."""
        return False

    def _regularizer(self, options: Options) -> Callable[[Tensor], Tensor] | None:
        """The term to add to the gradients of parameters that have none of their own."""
        decay = options.get("weight_decay")
        return decay if callable(decay) else L2Decay(decay) if decay else None

    def step(self) -> None:
        """Update each trainable parameter that has a gradient."""
        self._apply(self._gradients())

    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        if self._parameters is None or not in_dynamic_mode():
            raise RuntimeError("In a static program, call minimize(loss) and not step().")
        return _gradients(self._parameters)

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
            backward_once(loss, chosen or ())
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
        """Reset the parameters' gradients, which otherwise add up.

        With `set_to_zero=False`, a parameter is left alone until it next gets a gradient.
        """
        for parameter in self._parameters or ():
            parameter.clear_grad(set_to_zero)

    clear_gradients = clear_grad

    def get_lr(self) -> float:
        """The current learning rate."""
        return float(self._rate)

    def get_lr_scheduler(self) -> LRScheduler | None:
        """The schedule that the rate follows, or None if the rate is constant."""
        return self._schedule

    def set_lr(self, value: float | Tensor) -> None:
        """Change the learning rate, unless it follows a schedule. No step is traced again."""
        if self._schedule:
            raise RuntimeError("This optimizer's rate follows a schedule; call scheduler.step().")
        with mode.using(recorder=mode.recorder if in_dynamic_mode() else None):
            self._rate.set_value(value if isinstance(value, Tensor) else _rate_of(value))

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the rate or its schedule, and of each parameter's state.

        With `ReduceStrategy.Reduce` the state is gathered, so every worker must call this.
        """
        return self._state()

    def _state(self, view: Callable[[Tensor], Tensor] | None = None) -> dict[str, Any]:
        return {
            "optimizer": self._kind(),
            "learning_rate": self._schedule.state_dict() if self._schedule else self.get_lr(),
            "parameters": slots.saved(self._slots, self._parameters or (), view),
        }

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. If any parameter's state misfits, nothing is set."""
        if (kind := state_dict.get("optimizer")) != self._kind():
            raise ValueError(f"The state is of {kind or 'no optimizer'}, not of {self._kind()}.")
        rate = state_dict["learning_rate"]
        if isinstance(rate, Mapping) != bool(self._schedule):
            raise ValueError(
                "The state has a constant learning rate, but this optimizer follows a schedule."
                if self._schedule
                else "The state has a schedule, but this optimizer's learning rate is constant."
            )
        with mode.using(recorder=None):
            values = slots.fitted(self._slots, self._parameters or (), state_dict["parameters"])
            if self._schedule:
                self._schedule.set_state_dict(rate)
            else:
                self.set_lr(rate)
            slots.replace(self._slots, values)

    def _kind(self) -> str:
        """A user's subclass may be renamed without losing its checkpoints."""
        return next(x.__name__ for x in type(self).__mro__ if x.__module__.startswith("dpt."))

    @no_grad()
    def _apply(self, pairs: list[tuple[Tensor, Tensor]], skip: Tensor | None = None) -> None:
        if hooks.before_update:
            hooks.before_update(self, pairs)
        if not mode.recorder:
            slots.gather(self._slots)
        pending = {parameter: settled(gradient) for parameter, gradient in pairs}
        for options in (*self._groups, self._defaults):  # `minimize` may be given others
            members = [x for x in options.get("params", pending) if x in pending]
            group = [(x, pending.pop(x)) for x in members]
            clip = options.get("grad_clip")
            for parameter, gradient in clip(group) if clip else group:
                self._update(parameter, gradient, options, skip)

    def _update(
        self, parameter: Tensor, gradient: Tensor, options: Options, skip: Tensor | None
    ) -> None:
        ids = None
        decay = getattr(parameter, "regularizer", None) or self._regularizer(options)
        if decay and getattr(decay, "coeff", None) != 0:
            gradient = gradient + decay(parameter)
        elif self._skips_unused_rows(parameter, options):
            ids, gradient = split(gradient)
        factor = options.get("learning_rate", 1) * own_factor(parameter)
        rate = self._rate if factor == 1 else self._rate * factor
        update = Update(parameter, gradient, rate, ids, self._slots, skip)
        update.subtract(self._change(update, options))


def backward_once(loss: Tensor, parameters: Iterable[Tensor]) -> None:
    if all(x._get("_grad") is None for x in parameters):
        loss.backward()


def _gradients(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    trainable = (x for x in dict.fromkeys(parameters) if not x.stop_gradient)
    return [(x, gradient) for x in trainable if (gradient := x.grad) is not None]


def own_factor(parameter: Tensor) -> float:
    return getattr(parameter, "optimize_attr", {}).get("learning_rate", 1)


def _rate_of(number: float) -> float:
    return non_negative("The learning rate", number)
