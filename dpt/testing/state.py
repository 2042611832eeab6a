"""Finds the state that a step may use, under names that are the same in each run of a script."""

import gc
from collections import Counter

from dpt import unique_name
from dpt.ir.roles import Role
from dpt.runtime.debugging.hooks import PendingStep
from dpt.tensor.registry import registered
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Parameter, Tensor


class State:
    """The state that one run of a script makes."""

    def __init__(self) -> None:
        older = [x for x in _lasting() if x._role is not Role.RANDOM_STATE]
        self._older = {x: x._storage().version for x in older}
        """What was there before the run, and may have the names of what it makes."""

    def of(self, step: PendingStep) -> dict[str, Tensor]:
        if step.state is not None:
            return {name: x for name, x in step.state.items() if _has_elements(x)}
        gc.collect()
        own = self.named()
        uses = Counter(x.name for x in own)
        return {x.name: x for x in sorted(own, key=lambda x: x.name) if uses[x.name] == 1}

    def named(self) -> list[Tensor]:
        """A default name is given on demand, which tracing does sooner than eager code."""
        own = [x for x in _lasting() if x not in self._older]
        for tensor in own:
            tensor._name = tensor._name or tensor._label or unique_name.generate("parameter")
        return own

    def older_and_written(self) -> list[str]:
        return [x.name for x, version in self._older.items() if x._storage().version != version]


def is_copied(tensor: Tensor, is_written_by_steps: bool) -> bool:
    """Hyperparameters are left alone, or a difference in them would be hidden."""
    if isinstance(tensor, Parameter) or is_optimized(tensor) or tensor._role is Role.RANDOM_STATE:
        return True
    return is_written_by_steps and tensor._role is not Role.HYPERPARAMETER


def is_optimized(tensor: Tensor) -> bool:
    """Adam makes whole updates out of a gradient's rounding errors, so these are not compared."""
    return tensor._role is Role.OPTIMIZER_STATE or not tensor._stop_gradient


def _has_elements(tensor: Tensor) -> bool:
    data = tensor._data
    return not isinstance(data, Scoped) or global_scope().find_var(data.name) is not None


def _lasting() -> list[Tensor]:
    return [x for x in registered(Tensor) if isinstance(x._data, Storage)]
