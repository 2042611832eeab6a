"""Mixed precision: matrix products in 16 bits, over weights and gradients in float32."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpt import unique_name
from dpt.ir.kinds import is_half
from dpt.ops.arithmetic import maximum
from dpt.ops.casting import as_float, widened
from dpt.ops.creation import to_tensor
from dpt.ops.logic import isfinite, where
from dpt.ops.row_gradients import mapped, settled, split
from dpt.optimizer.optimizer import Optimizer, backward_once
from dpt.static.gradients import append_backward
from dpt.static.program import default_main_program, in_dynamic_mode
from dpt.tensor import dtypes
from dpt.tensor.dispatch import named_state, overwrite
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.tensor import Tensor, TensorLike

__all__ = ["GradScaler", "auto_cast"]

_Pairs = list[tuple[Tensor, Tensor]]


@contextlib.contextmanager
def auto_cast(enable: bool = True, *, dtype: DTypeLike = "float16") -> Iterator[None]:
    """A block of mixed precision: matrix products take and give `dtype`, and add up in float32.

    Sums, softmax, losses, powers, exp and log give float32. Other ops follow their inputs.

    Args:
        enable: False, to turn it off within another such block.
        dtype: "float16", which needs a `GradScaler`, or "bfloat16".

    Example:
        >>> with dpt.amp.auto_cast(dtype="bfloat16"):
        ...     print(nn.Linear(4, 2)(dpt.ones([8, 4])).dtype)
        bfloat16
    """
    half = dtypes.parse_dtype(dtype)
    if not is_half(half):
        raise ValueError(f"auto_cast takes the dtype float16 or bfloat16, not {half}.")
    with mode.using(precision=half if enable else None):
        yield


class GradScaler:
    """Multiplies the loss, so that small gradients survive float16, and skips steps that overflow.

    It decides on the whole batch's gradients, so all workers skip together. It may be used inside a
    step, where nothing waits for its decision.

    Args:
        enable: False, to leave the loss and the steps as they are.
        init_loss_scaling: The first scale.
        incr_ratio: The factor by which the scale grows.
        decr_ratio: The factor by which it shrinks.
        incr_every_n_steps: It grows after so many finite steps in a row.
        decr_every_n_nan_or_inf: It shrinks after so many overflows in a row.
        use_dynamic_loss_scaling: False, to keep the first scale.

    Example:
        >>> model, scaler = nn.Linear(4, 2), dpt.amp.GradScaler(init_loss_scaling=1024)
        >>> optimizer = dpt.optimizer.SGD(0.1, model.parameters())
        >>> with dpt.amp.auto_cast():
        ...     loss = model(dpt.ones([8, 4])).mean()
        >>> scaler.scale(loss).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
    """

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        if not (0 < init_loss_scaling < 2.0**128 and 0 < decr_ratio < 1 < incr_ratio):
            raise ValueError(
                "GradScaler needs a positive init_loss_scaling that fits float32, and 0 < "
                f"decr_ratio < 1 < incr_ratio, not {init_loss_scaling}, {decr_ratio}, {incr_ratio}."
            )
        if min(map(operator.index, (incr_every_n_steps, decr_every_n_nan_or_inf))) < 1:
            raise ValueError("incr_every_n_steps and decr_every_n_nan_or_inf must be at least 1.")
        self._is_enabled, self._is_dynamic = bool(enable), bool(use_dynamic_loss_scaling)
        self._growth, self._grow_after = incr_ratio, incr_every_n_steps
        self._decay, self._decay_after = decr_ratio, decr_every_n_nan_or_inf
        self._state = {
            "scale": _state("scale", np.float32(init_loss_scaling)),
            "incr_count": _state("incr_count", np.int64(0)),
            "decr_count": _state("decr_count", np.int64(0)),
            "found_inf": _state("found_inf", np.False_),
        }
        self._overflowed: dict[Optimizer, Tensor] = {}
        """For the optimizers whose gradients are unscaled but not yet used."""

    def scale(self, var: TensorLike) -> Tensor:
        """The loss times the scale, on which to call `backward`."""
        loss = as_float(var)
        return widened(loss) * self._state["scale"] if self._is_enabled else loss

    def unscale_(self, optimizer: Optimizer) -> None:
        """Restore true gradients, to see them before `step`. `grad_clip` gets them anyway."""
        if not self._is_enabled:
            return
        if optimizer in self._overflowed:
            raise RuntimeError("unscale_ was called twice for one optimizer with no step between.")
        pairs, self._overflowed[optimizer] = self._unscaled(optimizer._gradients())
        for parameter, gradient in pairs:
            parameter._set("_grad", gradient)

    def step(self, optimizer: Optimizer) -> None:
        """`optimizer.step()`, which changes nothing if a gradient is not finite."""
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        optimizer._apply(optimizer._gradients(), self._overflowed.pop(optimizer, None))

    def update(self) -> None:
        """Adjust the scale, once all optimizers have stepped."""
        self._overflowed.clear()  # of those that were unscaled, and then stepped without us or not
        if not (self._is_enabled and self._is_dynamic):
            return
        scale, good, bad, found = self._state.values()
        new_good, new_bad = where(found, 0, good + 1), where(found, bad + 1, 0)
        grows, decays = new_good >= self._grow_after, new_bad >= self._decay_after
        larger, smaller = scale * self._growth, maximum(scale * self._decay, 1)
        overwrite(scale, where(decays, smaller, where(grows & isfinite(larger), larger, scale)))
        overwrite(good, where(grows, 0, new_good))
        overwrite(bad, where(decays, 0, new_bad))
        overwrite(found, to_tensor(False))

    def minimize(self, optimizer: Optimizer, loss: Tensor) -> tuple[None, _Pairs]:
        """`optimizer.minimize` for a scaled loss, then `update`. It serves static programs too."""
        if not self._is_enabled:
            return optimizer.minimize(loss)
        if in_dynamic_mode():
            backward_once(loss, optimizer._parameters or ())
            self.step(optimizer)
            self.update()
            return None, optimizer._gradients()
        with default_main_program()._recorder.training():
            pairs, overflowed = self._unscaled(append_backward(loss, optimizer._parameters))
            optimizer._apply(pairs, overflowed)
            self.update()
        return None, pairs

    def state_dict(self) -> dict[str, Any]:
        """The scale and its counters, for a checkpoint."""
        return {name: tensor.item() for name, tensor in self._state.items()}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if state_dict.keys() != self._state.keys():
            raise ValueError(f"A GradScaler's state has {list(self._state)}, not {[*state_dict]}.")
        for name, tensor in self._state.items():
            tensor.set_value(state_dict[name])

    load_state_dict = set_state_dict

    @no_grad()
    def _unscaled(self, pairs: _Pairs) -> tuple[_Pairs, Tensor]:
        scale, found = self._state["scale"], self._state["found_inf"]
        pairs = [(x, mapped(lambda rows: rows / scale, settled(g))) for x, g in pairs]
        failures = [(~isfinite(split(gradient)[1])).any() for _, gradient in pairs]
        overflowed = functools.reduce(operator.or_, failures, to_tensor(False))
        overwrite(found, found | overflowed)
        return pairs, overflowed


def _state(name: str, initial: np.generic) -> Tensor:
    return named_state(unique_name.generate(f"loss_{name}"), initial)
