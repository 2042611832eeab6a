"""The part of a parameter and of its optimizer state that one update reads and writes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dpt import unique_name
from dpt.ir.op import DType, Type
from dpt.ir.roles import Role
from dpt.ops.casting import convert, detach
from dpt.ops.creation import full
from dpt.ops.embedding import put_rows, take_rows
from dpt.ops.logic import where
from dpt.tensor import dtypes
from dpt.tensor.dispatch import new_state, overwrite
from dpt.tensor.tensor import Strength, Tensor

Options = Mapping[str, Any]
"""An optimizer's settings for one group of parameters."""


@dataclass
class Update:
    """An equation that goes through this serves a whole tensor and a few of its rows alike."""

    parameter: Tensor
    gradient: Tensor
    rate: Tensor
    ids: Tensor | None
    """The rows that `gradient` holds, or None if it holds all."""
    slots: dict[tuple[Tensor, str], Tensor]
    """All of the optimizer's state, which is made on first use."""
    skip: Tensor | None = None
    """Where this is true, all state stays as it was."""

    def read(self, state: Tensor) -> Tensor:
        return state if self.ids is None else take_rows(state, self.ids)

    def write(self, state: Tensor, value: Tensor) -> None:
        value = convert(value, state.dtype)
        overwrite(state, value if self.ids is None else put_rows(state, self.ids, value))

    def subtract(self, change: Tensor) -> None:
        old = self.read(self.parameter)
        self.write(self.parameter, self._unless_skipped(old, old - change))

    def accumulate(self, name: str, kept: float, added: Tensor, initial: float = 0.0) -> Tensor:
        """Set state of the parameter's shape to `kept` times itself plus `added`, and return it."""
        return self.advance(
            name, lambda old: (old if kept == 1 else kept * old) + added, added.dtype, initial
        )

    def advance(
        self, name: str, rule: Callable[[Tensor], Tensor], dtype: DType, initial: float = 0.0
    ) -> Tensor:
        """Set state of the parameter's shape to `rule` of itself, and return it."""
        slot = self._moment(name, dtype, initial)
        old = self.read(slot)
        self.write(slot, new := self._unless_skipped(old, rule(old)))
        return new

    def previous(self, name: str) -> Tensor:
        """Such state as it is now. It starts at 0."""
        return detach(self.read(self._moment(name, self.gradient.dtype, 0.0)))

    def _moment(self, name: str, dtype: DType, initial: float) -> Tensor:
        slot = self._slot(name, Type(self.parameter.dims, dtype), initial)
        slot._role = Role.OPTIMIZER_STATE
        return slot

    def power(self, name: str, base: float) -> Tensor:
        """`base` to the number of updates, this one included. As state it needs no new trace."""
        slot = self._slot(name, Type((), dtypes.float64), 1.0)
        power = self._unless_skipped(slot, slot * base)
        overwrite(slot, power)
        power._strength = Strength.NUMBER
        return power

    def _unless_skipped(self, old: Tensor, new: Tensor) -> Tensor:
        return new if self.skip is None else where(self.skip, old, new)

    def _slot(self, name: str, kind: Type, initial: float) -> Tensor:
        if (self.parameter, name) not in self.slots:
            self.slots[self.parameter, name] = new_state(
                Tensor,
                unique_name.generate(f"{self.parameter.name}_{name}"),
                kind,
                lambda: full(kind.shape, initial, kind.dtype),
            )
        return self.slots[self.parameter, name]
