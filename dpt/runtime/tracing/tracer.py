"""Records one run of a step's body, leaving every tensor from outside as it was."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dpt.compiler.specialize import prune
from dpt.ir.dims import Shape
from dpt.ir.op import Type
from dpt.ir.program import Value
from dpt.ir.structural import FEED, FETCH
from dpt.ops.embedding import RowGradient
from dpt.runtime.accumulation import deferred_terms
from dpt.runtime.feeds import Feed
from dpt.tensor import dtypes
from dpt.tensor.mode import mode
from dpt.tensor.provenance import user_line
from dpt.tensor.ragged import Ragged
from dpt.tensor.recorder import Recorder
from dpt.tensor.storage import Source, Storage
from dpt.tensor.tensor import Strength, Tensor


class TraceError(RuntimeError, TypeError):
    """A step's body did something that a compiled step cannot repeat."""


def untraceable(what: str, remedy: str) -> TraceError:
    return TraceError(
        f"{user_line()}: {what}, but the body of a data_parallel step runs only once, to be "
        f"compiled. {remedy} Or decorate it with @dpt.data_parallel(trace=False)."
    )


def has_sparse_gradient(tensor: Tensor) -> bool:
    with mode.using(recorder=None):
        return isinstance(tensor._grad, RowGradient) and tensor._grad.is_sparse


def gradient_feeds(name: str, tensor: Tensor) -> dict[str, Feed]:
    """What has accumulated outside the step. Rows stay rows, which matters to lazy optimizers."""
    gradient: Any = tensor._grad
    with mode.using(recorder=None):
        if not has_sparse_gradient(tensor):
            return {name: gradient._array()}
        ids, rows = gradient.merged()
        return {
            f"{name}.ids": Ragged.of([ids._read()]),
            f"{name}.rows": Ragged(rows._read(), np.array([len(rows)])),
        }


class Tracer(Recorder[Tensor]):
    is_step = True
    gradient_terms = 1
    """If more than one, the gradients that the body leaves are kept as so many terms."""

    def __init__(self, note_outside: Callable[[object, str], None] | None = None) -> None:
        """`note_outside` is told of what outside tensors hold, such as hooks, with a label."""
        super().__init__()
        self._note_outside = note_outside
        self.observed: dict[tuple[int, str], tuple[Tensor, Any]] = {}
        """Fields of outside tensors that the body read, as they were when it began."""
        self.written: dict[tuple[int, str], tuple[Tensor, Any]] = {}
        """Fields of outside tensors that the body set, as it left them."""
        self.gradient_feeds: dict[str, Tensor] = {}
        """Outside tensors whose accumulated gradient is an input."""
        self.feeds: dict[str, Feed] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        self._fetches: dict[Value, int] = {}
        self._should_be_used: dict[Value, str] = {}

    def feed(
        self, name: str, feed: Feed, strength: Strength, rows: bool, shape: Shape | None = None
    ) -> Tensor:
        """`shape` is an array's own, with Varyings for some of its sizes."""
        self.feeds[name], dtype = feed, dtypes.as_dtype(feed.dtype)
        if isinstance(feed, Ragged):
            values = self.record_ragged(name, feed.shape[0], feed.shape[1:], dtype, rows)
            tokens = Tensor(values[0], strength)
            tokens._lengths = Tensor(values[1])
            return tokens
        attrs = {"name": name, "rows": rows}
        kind = Type(feed.shape if shape is None else shape, dtype)
        return Tensor(self.record(FEED, (), attrs, kind, name), strength)

    def fetch(self, tensor: Tensor) -> int:
        """Make the tensor a result of the step, and return its position among them."""
        value = self.value_of(tensor)
        if value not in self._fetches:
            self._fetches[value] = len(self._fetches)
            self.program.add(FETCH, [value], None, user_line())
        return self._fetches[value]

    def can_defer(self, tensor: Tensor) -> bool:
        return not isinstance(tensor._data, Value) or tensor._data in self.values

    def warn_unless_used(self, value: Value, message: str) -> None:
        self._should_be_used[value] = message

    def warn_of_unused(self) -> None:
        """Once the step's results are known."""
        needed = prune(self.program).producers() if self._should_be_used else {}
        for value, message in self._should_be_used.items():
            if value not in needed:
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def read_field(self, tensor: Tensor, field: str) -> Any:
        if isinstance(tensor._data, Value):
            return getattr(tensor, field)
        key = id(tensor), field
        if key in self.written:
            return self.written[key][1]
        _, content = self.observed.setdefault(key, (tensor, getattr(tensor, field)))
        if self._note_outside and isinstance(content, tuple) and content:
            self._note_outside(content, f"{field.lstrip('_')} of {tensor.name}")
        return self._gradient_feed(tensor) if isinstance(content, Tensor) else content

    def write_field(self, tensor: Tensor, field: str, content: Any) -> None:
        if isinstance(tensor._data, Value):
            setattr(tensor, field, content)
        else:
            self.written[id(tensor), field] = tensor, content

    def _gradient_feed(self, tensor: Tensor) -> Tensor:
        if not self.can_read and (terms := deferred_terms(tensor)) is not None:
            self.written[id(tensor), "_grad"] = tensor, (gradient := terms.sum(0))
            return gradient
        if tensor not in self._gradients:
            name = self.fresh_name("gradient")
            feeds = gradient_feeds(name, tensor).items()
            first, *rest = (self.feed(*pair, Strength.TENSOR, rows=False) for pair in feeds)
            self._gradients[tensor] = RowGradient([(first, rest[0])], tensor) if rest else first
            self.gradient_feeds[name] = tensor
            self.written[id(tensor), "_grad"] = tensor, self._gradients[tensor]
        return self._gradients[tensor]

    def elements_of(self, tensor: Tensor) -> np.ndarray:
        raise untraceable(
            "Python needs the elements of a tensor here",
            "Choose with dpt.where, and return whatever should be printed or kept.",
        )

    def new_state(self, name: str, kind: Type, initial: Callable[[], Tensor]) -> Source:
        with mode.using(recorder=None):
            return Storage(initial()._array())
