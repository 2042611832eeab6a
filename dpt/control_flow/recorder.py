"""Records one run of a loop's body, leaving the program around it and all its tensors alone."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dpt.ir.dims import symbols_in
from dpt.ir.op import Op, Type
from dpt.ir.program import Value
from dpt.ir.structural import FEED
from dpt.runtime.tracing.tracer import TraceError
from dpt.tensor.mode import mode
from dpt.tensor.provenance import user_line
from dpt.tensor.recorder import Recorder
from dpt.tensor.tensor import Tensor


def _refusal(what: str, remedy: str) -> TraceError:
    return TraceError(
        f"{user_line()}: {what}, but the function of a scan runs only once, to be recorded. "
        f"{remedy} Or write a Python loop."
    )


class BodyRecorder(Recorder[Tensor]):
    is_step = True

    def __init__(self, infers: bool = False) -> None:
        """With `infers`, dropout and its like are recorded as a test runs them."""
        super().__init__()
        self._outer, self._infers = mode.recorder, infers
        if self._outer:
            self.origins = dict(self._outer.origins)
            self.python_ops = self._outer.python_ops
        self.has_phases = self.is_in_gradient = False
        self.captured: dict[Value, Tensor] = {}
        """The tensors from outside that the body read, by the feeds that stand for them."""
        self.written: dict[Tensor, Value] = {}
        """The state that the body wrote, such as the random counter, with its last version."""
        self._feeds: dict[Tensor | Value, Value] = {}

    def feed(self, stem: str, kind: Type) -> Value:
        return self.record(FEED, (), {}, kind, self.fresh_name(stem))

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor._data, Value) and tensor._data in self.values

    def feed_for(self, outside: Tensor) -> Value:
        key = outside._data if isinstance(outside._data, Value) else outside
        if key not in self._feeds:
            self._feeds[key] = self.feed("captured", Type(outside.dims, outside.dtype))
            self.captured[self._feeds[key]] = outside
        return self._feeds[key]

    def value_of(self, tensor: Tensor) -> Value:
        if self.owns(tensor):
            return super().value_of(tensor)
        tensor._note_use()
        self.catch_up(tensor)
        return self.written.get(tensor) or self.feed_for(tensor)

    def catch_up(self, tensor: Tensor) -> None:
        if not self.owns(tensor):
            with mode.using(recorder=self._outer):
                tensor._catch_up()

    def assign(self, tensor: Tensor, value: Value) -> None:
        if self.owns(tensor):
            super().assign(tensor, value)
        elif self.is_in_gradient:
            raise _refusal(
                "A gradient writes to state, or draws random numbers, here",
                "Do that in a hook on a tensor outside the scan.",
            )
        elif tensor.persistable and tensor.stop_gradient:
            self.feed_for(tensor)
            self.written[tensor] = value
        else:
            raise _refusal(
                "A tensor from outside is written to here",
                "Put it in the carry, or return each step's part, which scan stacks.",
            )

    def record_all(
        self,
        op: Op,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        results: Sequence[Type],
        name: str | None = None,
    ) -> list[Value]:
        given, made = (symbols_in(tuple(x.shape for x in typed)) for typed in (inputs, results))
        if op.waits and not made <= given:
            raise _refusal(
                "A shape depends on the elements of a tensor here",
                "Keep each step's shapes the same, and mask with dpt.where.",
            )
        return super().record_all(op, inputs, attrs, results, name)

    def by_phase(self, train: Callable[[], Tensor], infer: Callable[[], Tensor]) -> Tensor:
        self.has_phases = True
        return infer() if self._infers else train()

    def read_field(self, tensor: Tensor, field: str) -> Any:
        if self._outer and not self.owns(tensor):
            return self._outer.read_field(tensor, field)
        return getattr(tensor, field)

    def write_field(self, tensor: Tensor, field: str, content: Any) -> None:
        if not self.owns(tensor):
            raise _refusal(
                "The grad, the stop_gradient or the hooks of a tensor from outside change here",
                "Do that before the scan, or after it.",
            )
        setattr(tensor, field, content)

    def elements_of(self, tensor: Tensor) -> NoReturn:
        raise _refusal(
            "Python needs the elements of a tensor here",
            "Choose with dpt.where, and return whatever should be printed or kept.",
        )

    def new_state(self, name: str, kind: Type, initial: Callable[[], Tensor]) -> NoReturn:
        raise _refusal("State is created here", "Build layers before the scan.")
