"""Finds the state that a step may use, under names that are the same in each run of a script."""

import gc
from collections import Counter
from typing import TypeVar

from dpt import unique_name
from dpt.nn.layer import Layer
from dpt.ops import random
from dpt.optimizer.optimizer import Optimizer
from dpt.tensor.probe import Call
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Parameter, Tensor

T = TypeVar("T")


class State:
    """Eager code does not declare its state, so this looks through the live objects."""

    def __init__(self) -> None:
        self._older = {id(x): x for x in _lasting() if not _is_random(x)}
        """What was there before the run, and may have the names of what it makes."""
        self._snapshots = [(x, x._storage()._snapshots) for x in self._older.values()]

    def of(self, call: Call) -> dict[str, Tensor]:
        if call.state is not None:
            return {name: x for name, x in call.state.items() if _has_elements(x)}
        gc.collect()
        _name_plain_tensors()
        # "tensor_N" is given on demand, which tracing does sooner than eager code.
        named = [
            (x._name, x)
            for x in _lasting()
            if id(x) not in self._older and x._name and not x._name.startswith("tensor_")
        ]
        uses = Counter(name for name, _ in named)
        return {name: x for name, x in sorted(named, key=lambda pair: pair[0]) if uses[name] == 1}

    def older_and_written(self) -> list[str]:
        return [
            x.name
            for x, snapshots in self._snapshots
            if x._storage()._holder is None and x._storage()._snapshots is not snapshots
        ]


def is_copied(name: str, tensor: Tensor, is_written_by_steps: bool) -> bool:
    """Settings are left alone, or a difference in them would be hidden."""
    is_weight = isinstance(tensor, Parameter) or is_optimized(tensor)
    return is_weight or _is_random(tensor) or (is_written_by_steps and "learning_rate" not in name)


def is_optimized(tensor: Tensor) -> bool:
    """Adam makes whole updates out of a gradient's rounding errors, so these are not compared."""
    return tensor._is_optimizer_state or not tensor._stop_gradient


def _is_random(tensor: Tensor) -> bool:
    return tensor is random._seed or tensor is random._counter


def _has_elements(tensor: Tensor) -> bool:
    data = tensor._data
    return not isinstance(data, Scoped) or global_scope().find_var(data.name) is not None


def _lasting() -> list[Tensor]:
    return [x for x in _instances(Tensor) if x.persistable and isinstance(x._data, Storage)]


def _name_plain_tensors() -> None:
    """Those made by `to_tensor` have no name, so they are named after their owners."""
    for layer in _instances(Layer):
        if "_full_name" in vars(layer):  # its constructor may have failed
            for name, buffer in layer.named_buffers(include_sublayers=False):
                buffer._name = buffer._name or f"{layer.full_name()}.{name}"
    optimizers = [x for x in _instances(Optimizer) if hasattr(x, "_rate")]  # type: ignore[type-abstract]
    for optimizer in sorted(optimizers, key=lambda x: x._rate.name):
        for parameter in optimizer._parameters or ():
            parameter._name = parameter._name or unique_name.generate("parameter")


def _instances(cls: type[T]) -> list[T]:
    # isinstance would wake lazy proxies.
    return [x for x in gc.get_objects() if cls in type(x).__mro__]
