"""Functions that see a tensor's gradient, and may replace it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

from dpt.autodiff.side_effects import PythonState, definition_of
from dpt.ir.dims import same_shape
from dpt.ops.casting import clone
from dpt.tensor.dispatch import _parent, alias
from dpt.tensor.foreign import is_array
from dpt.tensor.mode import can_read, mode
from dpt.tensor.tensor import Node, Tensor, method

Hook: TypeAlias = Callable[[Tensor], Any]


class _Entry(functools.partial[Any]):
    """An object for each registration, should one function be added twice."""


class _Hooks(tuple[_Entry, ...]):
    def __deepcopy__(self, memo: object) -> tuple[()]:
        """A copy, such as an average, has none. A pickle keeps them, for `spawn`'s workers."""
        return ()


class TensorHookRemoveHelper:
    """Takes a hook off its tensor again."""

    def __init__(self, vertex: Node | Tensor, hook: Hook) -> None:
        self._vertex, self._entry = vertex, _Entry(hook)
        self._keep(*hooks_of(vertex), self._entry)

    def remove(self) -> bool:
        """Remove the hook. Returns False, with a warning, if it was removed before."""
        hooks = hooks_of(self._vertex)
        if self._entry not in hooks:
            warnings.warn("This hook has been removed already.", RuntimeWarning, stacklevel=2)
            return False
        self._keep(*(entry for entry in hooks if entry is not self._entry))
        return True

    def _keep(self, *entries: _Entry) -> None:
        hooks = _Hooks(entries) or ()
        if isinstance(self._vertex, Tensor):
            self._vertex._set("_hooks", hooks)
        else:
            self._vertex.hooks = hooks


@method()
def register_hook(x: Tensor, hook: Hook) -> TensorHookRemoveHelper:
    """Call `hook(gradient)` in each backward pass, once this tensor's gradient is complete.

    Args:
        hook: Given the whole batch's gradient, of this tensor's shape. It returns the gradient to
            use instead, or None. Several hooks run in the order in which they were added.

    Returns:
        A handle whose `remove()` takes the hook off again.

    Example:
        >>> x = dpt.to_tensor([1.0, 2.0], stop_gradient=False)
        >>> handle = x.register_hook(lambda gradient: gradient.clip(max=3))
        >>> (x * x).sum().backward()
        >>> x.grad.tolist()
        [2.0, 3.0]
    """
    if not callable(hook):
        raise TypeError(f"register_hook takes a function, not {type(hook).__name__}.")
    x._catch_up()
    if (vertex := _parent(x)) is None:
        raise RuntimeError(
            "This tensor gets no gradient, so a hook on it would never run. Set its stop_gradient "
            "to False, or compute it from something trainable, outside no_grad."
        )
    if mode.recorder and f"{x.name}@GRAD" in mode.recorder.latest:
        warnings.warn(
            f"The program has the gradient of {x.name!r} already, without this hook. Register it "
            "before minimize or append_backward.",
            RuntimeWarning,
            stacklevel=2,
        )
    return TensorHookRemoveHelper(vertex, hook)


def hooks_of(vertex: Node | Tensor) -> tuple[Any, ...]:
    """A leaf's are read as its flags are, so a trace holds only while they stay the same."""
    return vertex._get("_hooks") if isinstance(vertex, Tensor) else vertex.hooks


def run_hooks(hooks: tuple[_Entry, ...], gradient: Tensor) -> Tensor:
    for entry in hooks:
        given = clone(gradient)  # other tensors may have this very gradient
        result = entry(given) if can_read() else _traced(entry, given)
        if result is None:
            gradient = given if given._was_overwritten else gradient
        else:
            gradient = fitted_gradient(result, gradient, f"The hook at {definition_of(entry)}")
    return gradient


def fitted_gradient(result: Any, like: Tensor, giver: str) -> Tensor:
    """A gradient that the user's code gave, as a tensor like that one."""
    if not (isinstance(result, Tensor) or is_array(result)):
        raise TypeError(f"{giver} must give a tensor or None, not {type(result).__name__}.")
    if not same_shape(result.dims if isinstance(result, Tensor) else result.shape, like.dims):
        raise ValueError(
            f"{giver} gave a gradient of shape {list(result.shape)} for a tensor of shape "
            f"{like.shape}."
        )
    fitted = like._fitted(result)
    return alias(fitted, mode.grad_enabled)  # the user may go on to change their own


def _traced(hook: _Entry, given: Tensor) -> Any:
    assert mode.recorder
    value, before = mode.recorder.value_of(given), PythonState(hook)
    result = hook(given)
    effect = before.what_changed() or ("prints" if before.prints else None)
    message = (
        f"The hook at {definition_of(hook)} {effect or 'has no effect on any tensor'}, but its "
        "Python runs only while a step or a program is traced, and not at each run. Keep what it "
        "finds in a tensor with set_value, or use @dpt.data_parallel(trace=False)."
    )
    if effect:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    elif result is None and not given._was_overwritten:
        mode.recorder.warn_unless_used(value, message)
    return result
