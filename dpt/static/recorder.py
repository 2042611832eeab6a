"""Records a static program, and remembers which of its ops are there only to train."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from dpt.ir.dims import Symbol
from dpt.ir.op import Type
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import LOAD, STORE
from dpt.ops.casting import clone
from dpt.static.rechecks import RunCheck
from dpt.tensor.mode import mode
from dpt.tensor.recorder import Recorder
from dpt.tensor.scope import Scoped
from dpt.tensor.storage import Source
from dpt.tensor.tensor import Node, Tensor


class StaticRecorder(Recorder[Tensor]):
    def __init__(self, startup: Callable[[], StaticRecorder]) -> None:
        super().__init__()
        self._startup = startup
        self._training: set[Operation] = set()
        self.is_startup = False
        self.feeds: dict[str, Value] = {}
        self.ragged: dict[str, Symbol] = {}
        """The ragged feeds, each with its number of samples."""
        self.stopped: set[Node] = set()
        """Results with `stop_gradient` set, which also holds for the ops that used them before."""
        self.stand_ins: dict[Value, Value] = {}
        """What takes the place of a training op's result in a test, as for dropout."""
        self.check_run: RunCheck | None = None
        """Set for a program that was read from a file."""

    def fresh_name(self, stem: str) -> str:
        name = super().fresh_name(stem)
        while name in self.latest:
            name += "_"
        return name

    def value_of(self, tensor: Tensor) -> Value:
        self.catch_up(tensor)
        if isinstance(tensor._data, Value) and tensor._data not in self.values:
            raise RuntimeError(
                f"{tensor.name!r} belongs to another program. Use it under the program_guard that "
                "it was built in, and clone a program only once it has all that you will fetch."
            )
        return super().value_of(tensor)

    def can_defer(self, tensor: Tensor) -> bool:
        """Not state, which a run stores whatever it is asked to fetch."""
        return isinstance(tensor._data, Value) and tensor._data in self.values

    def write_field(self, tensor: Tensor, field: str, content: Any) -> None:
        super().write_field(tensor, field, content)
        if field == "_stop_gradient" and isinstance(tensor._origin, Node):
            (self.stopped.add if content else self.stopped.discard)(tensor._origin)

    def elements_of(self, tensor: Tensor) -> None:
        if isinstance(tensor._data, Value):
            raise TypeError(
                f"{tensor.name!r} is a variable of a static program and has no elements yet. "
                "Fetch it with Executor.run, or choose between values with dpt.where."
            )

    def new_state(self, name: str, kind: Type, initial: Callable[[], Tensor]) -> Source:
        startup = self._startup()
        target = Tensor(Scoped(name, kind.shape, kind.dtype))  # type: ignore[arg-type]
        target._name = name
        startup.is_startup = True
        # Programs that share a start-up program share its parameters; the first sets their values.
        if name not in startup.state or startup.state[name]._data != target._data:
            with mode.using(recorder=startup):
                startup.assign(target, startup.value_of(initial()))
        return target._data  # type: ignore[return-value]

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A test leaves out the ops recorded inside the block, such as gradients and updates."""
        self.catch_up_all()
        first = len(self.program.operations)
        try:
            yield
            self.catch_up_all()
        finally:
            self._training.update(self.program.operations[first:])

    def by_phase(self, train: Callable[[], Tensor], infer: Callable[[], Tensor]) -> Tensor:
        inferred = clone(infer())
        with self.training():
            trained = clone(train())
        self.stand_ins[self.value_of(trained)] = self.value_of(inferred)
        return clone(trained)  # a variable that both programs have, so that both can fetch it

    def copy(self) -> StaticRecorder:
        self.catch_up_all()
        twin = StaticRecorder(self._startup)
        vars(twin).update({name: copy.copy(part) for name, part in vars(self).items()})
        twin.program = Program(self.program)
        return twin

    def without_training(self) -> StaticRecorder:
        """A copy that lacks the training ops and whatever needs one that has no stand-in."""
        twin = self.copy()
        twin.program, twin.values = Program(), set()
        current: dict[str, Value] = {}
        replaced = dict(self.stand_ins)
        for operation in self.program:
            inputs = tuple(replaced.get(x, x) for x in operation.inputs)
            is_training = operation in self._training and operation.op is not LOAD
            if not is_training and twin.values.issuperset(inputs):
                twin.program.operations.append(operation.replace(inputs=inputs))
                twin.values.update(operation.outputs)
                if operation.op in (LOAD, STORE):
                    (current[operation.attrs["name"]],) = operation.outputs or inputs
            elif is_training and operation.op is STORE:
                replaced[operation.inputs[0]] = current[operation.attrs["name"]]
        twin.latest = {name: x for name, x in self.latest.items() if x in twin.values} | current
        return twin
