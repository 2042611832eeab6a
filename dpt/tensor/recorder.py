"""Writes the ops that are called into a Program. Static programs and traces both build on this."""

import abc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dpt.ir.dims import Dim, Shape
from dpt.ir.op import DType, Op, Type
from dpt.ir.program import Operation, Program, Value
from dpt.ir.structural import FEED, LOAD, STORE
from dpt.tensor.provenance import attributed_to, provenance, user_line
from dpt.tensor.ragged import token_count
from dpt.tensor.storage import Deferred, Source, Storage

FOREIGN_TENSOR = (
    "belongs to another program, or was computed inside a data_parallel step or a scan, and kept. "
    "Return it from the step or scan, or copy it into an existing tensor with set_value."
)


class Variable(Protocol):
    """What a recorder needs of a tensor."""

    _data: Source | Value

    @property
    def name(self) -> str: ...

    def _note_use(self) -> None: ...


T = TypeVar("T", bound=Variable)


class Recorder(abc.ABC, Generic[T]):
    is_step = False
    """True if the code being recorded is a step's body, all of which must happen at each run."""
    can_read = False
    call_unobserved: Callable[..., Any] | None = None
    """While a body is observed, the quicker way to call code that reads only its arguments."""

    def __init__(self) -> None:
        self.program = Program()
        self.state: dict[str, T] = {}
        """Tensors from outside the program that it loads or stores, by their names in it."""
        self.values: set[Value] = set()
        self.latest: dict[str, Value] = {}
        """The newest version of each variable."""
        self.state_names: dict[T, str] = {}
        self.origins: dict[T, Any] = {}
        """How the newest version of an outside tensor was computed. It must not outlive a run."""
        self.deferred: dict[T, Deferred] = {}
        """Writes to parts of tensors, which are recorded once the whole is wanted."""
        self.python_ops: dict[object, str] = {}
        """Those that were called, with their names. A pool's workers get copies of their code."""
        self.callbacks: list[tuple[Value, Callable[[T], None]]] = []
        """Values to be shown to a function after each run, like `jax.debug.callback`."""

    def record(
        self,
        op: Op,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        result: Type,
        name: str | None = None,
    ) -> Value:
        return self.record_all(op, inputs, attrs, [result], name)[0]

    def record_all(
        self,
        op: Op,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        results: Sequence[Type],
        name: str | None = None,
    ) -> list[Value]:
        outputs = []
        for result in results:
            outputs.append(value := Value(name or self.fresh_name(op.name), *result))
            self.values.add(value)
            self.latest[value.name] = value
        number = provenance.sequence_number or len(self.program.operations) + 1
        origin = user_line(), number, provenance.block
        operation = Operation(op, tuple(inputs), tuple(outputs), dict(attrs), *origin)
        self.program.operations.append(operation)
        return outputs

    def record_ragged(
        self, name: str, samples: Dim, token: Shape, dtype: DType, rows: bool = True
    ) -> tuple[Value, Value]:
        """The tokens and the lengths of a ragged input."""
        count = token_count(name)
        attrs = {"name": name, "rows": rows, "samples": samples, "tokens": count}
        tokens, lengths = Type((count, *token), dtype), Type((samples,), np.dtype(np.int64))
        return (
            self.record(FEED, (), {**attrs, "part": "tokens"}, tokens, name),
            self.record(FEED, (), {**attrs, "part": "lengths"}, lengths, f"{name}.lengths"),
        )

    def fresh_name(self, stem: str) -> str:
        return f"{stem}_{len(self.values)}"

    def value_of(self, tensor: T) -> Value:
        tensor._note_use()
        self.catch_up(tensor)
        data = tensor._data
        if isinstance(data, Value):
            if data not in self.values:
                raise RuntimeError(f"Tensor {data.name!r} {FOREIGN_TENSOR}")
            return data
        name = self._state_name(tensor)
        if name not in self.latest:
            self.record(LOAD, (), {"name": name}, Type(data.shape, data.dtype), name)
        return self.latest[name]

    def assign(self, tensor: T, value: Value) -> None:
        """Make `value` the tensor's next version."""
        if isinstance(tensor._data, Value):
            name, tensor._data = tensor.name, value
        else:
            name = self._state_name(tensor)
            self.program.add(STORE, [value], None, user_line(), name=name)
        self.latest[name] = value

    def can_defer(self, tensor: T) -> bool:
        """A recorder that says so must `catch_up_all` before its program is used."""
        return False

    def catch_up(self, tensor: T) -> None:
        """Carry out the tensor's deferred writes."""
        if isinstance(tensor._data, Storage):
            tensor._data.catch_up()
        if self.deferred and (writes := self.deferred.pop(tensor, None)):
            value = writes.finish()
            with attributed_to(writes.source):
                self.assign(tensor, value)

    def catch_up_all(self) -> None:
        for tensor in list(self.deferred):
            self.catch_up(tensor)

    def warn_unless_used(self, value: Value, message: str) -> None:
        """For a value that was just recorded. A step can wait to see whether it is returned."""
        if not any(value in operation.inputs for operation in reversed(self.program.operations)):
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def by_phase(self, train: Callable[[], T], infer: Callable[[], T]) -> T:
        """`train()`. A program that can be cloned for a test records `infer()` too."""
        return train()

    def read_field(self, tensor: T, field: str) -> Any:
        """Tensors' gradients and flags pass through here, so that a trace can replay them."""
        return getattr(tensor, field)

    def write_field(self, tensor: T, field: str, content: Any) -> None:
        setattr(tensor, field, content)

    @abc.abstractmethod
    def elements_of(self, tensor: T) -> np.ndarray | None:
        """None if they are the tensor's own. Raises if Python may not look at them now."""

    @abc.abstractmethod
    def new_state(self, name: str, kind: Type, initial: Callable[[], T]) -> Source:
        """Elements that outlive a run, such as a parameter's."""

    def _state_name(self, tensor: T) -> str:
        if tensor not in self.state_names:
            name = tensor.name
            while name in self.state or name in self.latest:
                name += "'"
            self.state[name], self.state_names[tensor] = tensor, name
        return self.state_names[tensor]
