"""The Tensor class. Its arithmetic is attached by the files that declare the ops."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from dpt import unique_name
from dpt.ir.dims import Dim, Shape, is_counted, product
from dpt.ir.op import DType, Op
from dpt.ir.program import Operation, Value
from dpt.ir.roles import Role
from dpt.ir.varying import plain
from dpt.spellings.attributes import refuse_call
from dpt.tensor.counted_size import CountedSize
from dpt.tensor.device import HOST, Array, Device
from dpt.tensor.lazy import Lazy, row_blocks
from dpt.tensor.mode import can_read, mode
from dpt.tensor.pending import Pending
from dpt.tensor.recorder import FOREIGN_TENSOR
from dpt.tensor.registry import register
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.storage import Source, Storage
from dpt.tensor.unread_writes import UnreadWrite

F = TypeVar("F", bound=Callable[..., Any])
TensorLike: TypeAlias = Any
"""A Tensor, a NumPy array, a number or a nested list of numbers."""

_NOT_COPIED = (
    *("_origin", "_grad", "_had_grad", "_gradient_terms", "_shares_name"),
    *("_links", "_is_in_chain", "_unread", "_unread_in_views"),
)


class Strength(enum.IntEnum):
    """How weak an operand's type is, as in JAX. The strongest decide a result's float type."""

    NUMBER = 0
    ARRAY = 1
    TENSOR = 2


Firmness = Strength  # its name in older pickles


@dataclass(eq=False, slots=True)
class Node:
    """How a tensor was computed, kept for its gradient."""

    op: Op
    attrs: dict[str, Any]
    saved: tuple[Array | Value, ...] | None
    """The results and then the inputs, as they were. None once a backward pass has freed them."""
    parents: tuple[Node | Tensor | None, ...]
    """For each input that needs a gradient, its Node, or the tensor itself if it is a leaf."""
    recorded: Operation | None
    """None in eager code."""
    hooks: tuple[Any, ...] = ()


@dataclass(eq=False, slots=True)
class Link:
    """How a view was taken from its parent, which it does not keep alive."""

    parent: weakref.ref[Tensor]
    was_changed: bool
    """Whether the parent had been written to by then."""
    detaches: bool
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    part: int | None
    """Which of the results it is, if the function gives a list."""


class Tensor:
    """An array that takes part in gradients. Make one with `to_tensor`.

    It has NumPy's operators and indexing. Most of dpt's functions are its methods too, so
    `x.sum(1)` is `dpt.sum(x, 1)`, and a method whose name ends in an underscore changes the tensor.
    While a step is traced or a program is built, a tensor has a shape and a type but no elements
    yet.

    Example:
        >>> x = dpt.to_tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> (x[:, 0] * 2 + x.sum(1)).tolist()
        [5.0, 13.0]
    """

    __array_priority__ = 100  # so that `array * tensor` is a tensor

    persistable = False
    """True for state that steps keep, such as parameters."""

    _name: str | None = None
    _label: str | None = None
    """For state without a name: where its owner keeps it."""
    _role: Role | None = None
    _origin: Node | Tensor | None = None
    _stop_gradient = True
    _grad: Tensor | None = None
    _had_grad = False
    _gradient_terms: Tensor | None = None
    """Where steps keep its gradient under `defer_gradient_sync`."""
    _hooks: tuple[Any, ...] = ()
    """A leaf's. Those of a computed tensor are on its Node."""
    _was_overwritten = False
    _lengths: Tensor | None = None
    """If its rows are the tokens of a ragged batch, how many each sample has."""
    _shares_name = False
    """True if its value was recorded under the name of the tensor that it was detached from."""

    _links: tuple[Link, ...] = ()
    """For a view, the way to it from its base. See `views.py`, as for the next three."""
    _is_in_chain = False
    _unread: UnreadWrite | None = None
    _unread_in_views: set[UnreadWrite] | None = None

    def __init__(self, data: Source | Value | Array, strength: Strength = Strength.TENSOR):
        """Takes `data` over without a copy. Users call `to_tensor`."""
        if not hasattr(data, "dtype"):
            raise TypeError("Make tensors with dpt.to_tensor(data).")
        is_array = hasattr(data, "strides") or isinstance(data, Lazy)
        self._data: Source | Value = Storage(data) if is_array else data
        self._strength = strength

    @property
    def dims(self) -> Shape:
        """For the engine; users call `dpt.shape`. A size that a feed decides is a symbol."""
        return self._data.shape

    @property
    def shape(self) -> list[int]:
        """The sizes as a list: in a step, the whole batch's. One that is not known yet is -1."""
        return [_shown(dim) for dim in self.dims]

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy type."""
        return self._data.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.dims)

    @property
    def size(self) -> int:
        """The number of elements."""
        refuse_call("dpt.Tensor", "size")
        return _shown(product(self.dims))

    @property
    def name(self) -> str:
        """Its name, by which a static program's variables are fetched."""
        return self._name or self._default_name

    @functools.cached_property
    def _default_name(self) -> str:
        return self._data.name if isinstance(self._data, Value) else unique_name.generate("tensor")

    @property
    def is_leaf(self) -> bool:
        """Whether gradients end here, since it was not computed from anything trainable."""
        return self._origin is None

    @property
    def stop_gradient(self) -> bool:
        """Whether gradients stop short of this tensor. Set it to True to freeze a parameter."""
        return self._get("_stop_gradient")

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        self._catch_up()
        self._set("_stop_gradient", bool(stop))
        if stop and mode.recorder:
            mode.recorder.origins.pop(self, None)

    @property
    def requires_grad(self) -> bool:
        """The opposite of `stop_gradient`."""
        return not self.stop_gradient

    @requires_grad.setter
    def requires_grad(self, requires: bool) -> None:
        self.stop_gradient = not requires

    @property
    def data(self) -> Tensor:
        """The tensor itself, as in Paddle. Assigning to it is `set_value`."""
        return self

    @property
    def grad(self) -> Tensor | None:
        """The whole batch's gradient: None before any backward pass, zeros after `clear_grad`."""
        if self._get("_grad") is None and self._get("_had_grad"):
            self._set("_grad", self._zeros_like())
        gradient = self._get("_grad")
        if gradient is not None and self._gradient_terms is not None and not mode.recorder:
            gradient._catch_up()  # takes any deferred sum now, since later steps change its terms
        return gradient

    @grad.setter
    def grad(self, gradient: TensorLike | None) -> None:
        self._set("_grad", None if gradient is None else self._detached_like(gradient))
        self._set("_had_grad", gradient is not None)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Reset `grad` to zeros, or with `set_to_zero=False` to None."""
        self._set("_grad", None)
        if not set_to_zero:
            self._set("_had_grad", False)

    clear_gradient = clear_grad

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def cpu(self) -> Tensor:
        """The tensor itself, since its elements go to whichever device wants them."""
        return self

    def numpy(self) -> np.ndarray:
        """A copy of the elements, as a NumPy array."""
        return np.array(self._read(), order="C")

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.dims and self.size != 1 and (not isinstance(self._data, Value) or can_read()):
            raise ValueError(f"A tensor of shape {self.shape} is not one number; reduce it first.")
        return self._read().item()

    def tolist(self) -> Any:
        """The elements, as nested Python lists."""
        return self._read().tolist()

    def _note_use(self) -> None:
        """Its elements are being read."""
        if self._unread:
            self._unread.settle()
            self._unread = None
            if self._links and self._links[-1].detaches:
                self._links = ()  # it has served as a copy
        if self._links and mode.recorder and not isinstance(self._data, Value):
            self._links = ()  # a program will go on reading it unseen
        for write in list(self._unread_in_views or ()):
            write.warn_of_use()

    def _catch_up(self) -> None:
        """Carry out its deferred writes, which completes its origin. Reading it does so too."""
        if mode.recorder:
            mode.recorder.catch_up(self)
        elif isinstance(self._data, Storage):
            self._data.catch_up()

    def _read(self) -> np.ndarray:
        if self._unread or self._unread_in_views:
            self._note_use()
        if mode.recorder and (elements := mode.recorder.elements_of(self)) is not None:
            return elements
        if isinstance(self._data, Value):
            raise RuntimeError(f"Tensor {self.name!r} has no elements: it {FOREIGN_TENSOR}")
        return self._data.read()

    def _peek(self) -> np.ndarray:
        """As `_read`, for a caller that is done with the elements before the next step."""
        if mode.recorder or not isinstance(self._data, Storage | Scoped):
            return self._read()
        if self._unread or self._unread_in_views:
            self._note_use()
        return self._storage().gathered().peek()

    def _peek_blocks(self) -> Iterator[np.ndarray]:
        """`_peek`, in blocks of rows if it is lazy or stays sharded, and so may not fit whole."""
        data = self._data
        if (
            not mode.recorder
            and isinstance(data, Storage)
            and (data.lazy or data.gathered().sharded_in)
        ):
            yield from map(data.rows, row_blocks(data.shape))
        else:
            yield self._peek()

    def _array(self, device: Device | None = None) -> Array:
        """The elements on `device`, or else wherever they are. Unlike `_read`, it need not wait."""
        if self._unread or self._unread_in_views:
            self._note_use()
        if not mode.recorder and isinstance(data := self._data, Storage | Scoped):
            storage = data if isinstance(data, Storage) else data.storage(global_scope()).gathered()
            return storage.on(device) if device else storage.anywhere()
        return device.take(self._read()) if device else self._read()

    def _operand(self, device: Device) -> Array | Pending:
        """As `_array`, for an eager op, which may leave elements that are pending as they are."""
        data = self._data
        if type(data) is Storage and not (self._unread or self._unread_in_views):
            waiting = data.deferred
            is_pending = waiting and isinstance(waiting, Pending) and device is HOST
            return waiting if is_pending else data.on(device)
        return self._array(device)

    def _elements(self) -> Array | Lazy:
        """As `_array`, but if they are lazy they stay so."""
        if mode.recorder or not (isinstance(self._data, Storage) and self._data.lazy):
            return self._array()
        self._note_use()
        return self._data.lazy

    def _storage(self) -> Storage:
        """The elements as state that a step can load and store."""
        assert not isinstance(self._data, Value)
        if isinstance(self._data, Scoped):
            return self._data.storage(global_scope())
        if not isinstance(self._data, Storage):
            self._data = Storage(self._data.read())
        return self._data

    def _persist(self) -> None:
        """Make it state, which lasts from step to step."""
        self.persistable = True
        register(self)

    def _get(self, field: str) -> Any:
        return mode.recorder.read_field(self, field) if mode.recorder else getattr(self, field)

    def _set(self, field: str, content: Any) -> None:
        if mode.recorder:
            mode.recorder.write_field(self, field, content)
        else:
            setattr(self, field, content)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._read(), dtype, order="C")

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("Only an integer tensor of shape [] can stand for an integer.")
        return int(self)

    def __len__(self) -> int:
        if not self.dims or not isinstance(self.dims[0], int):
            raise TypeError(f"A tensor of shape {self.shape} has no known length.")
        return self.dims[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))  # so that the rows are the caller's views

    def __hash__(self) -> int:
        return id(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        kind = f"shape={self.shape}, dtype={self.dtype}, stop_gradient={self._stop_gradient}"
        if isinstance(self._data, Value) or mode.recorder:
            return f"{type(self).__name__}(name={self.name!r}, {kind})"
        elements = np.array2string(self._read(), separator=", ", prefix=" " * 7)
        return f"{type(self).__name__}({kind},\n       {elements})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a leaf with the same elements, and has no gradient yet."""
        kept = {key: item for key, item in vars(self).items() if key not in _NOT_COPIED}
        if isinstance(self._data, Storage):
            if self._data.lazy:
                return {**kept, "_data": self._data.lazy}
            self._data.gathered()  # as when an optimizer is copied
        return {**kept, "_data": self._read()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _data=Storage(state["_data"]))
        if "_firmness" in state:
            self._strength = vars(self).pop("_firmness")
        if self.persistable:
            register(self)

    if TYPE_CHECKING:  # attached with `method`

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __invert__(self) -> Tensor: ...
        def __eq__(self, other: TensorLike) -> Tensor: ...  # type: ignore[override]
        def __ne__(self, other: TensorLike) -> Tensor: ...  # type: ignore[override]
        def _binary(self, other: TensorLike) -> Tensor: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _binary
        __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __rpow__ = _binary
        __matmul__ = __rmatmul__ = __and__ = __or__ = __xor__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary


class Parameter(Tensor):
    """A tensor that optimizers train. `ParamAttr` sets its attributes.

    Attributes:
        need_clip: Whether an optimizer's `grad_clip` applies to it.
        optimize_attr: Holds the factor on its rate, under "learning_rate".
        regularizer: Its own weight decay, or None.
    """

    persistable = True
    _stop_gradient = False
    need_clip: bool
    optimize_attr: dict[str, float]
    regularizer: Callable[[Tensor], Tensor] | None

    trainable = Tensor.requires_grad

    def initialize(self) -> None:
        """Work out its values now, if it was made under `LazyGuard`. Any read would do so too."""
        if isinstance(self._data, Storage) and self._data.lazy:
            self._data.anywhere()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_name": unique_name.generate(f"{state['_name']}_copy")})


def _shown(dim: Dim) -> Any:
    """An unknown size is -1 in a static program. In a step it is a symbol, which ops accept."""
    if isinstance(dim, int):
        return dim if type(dim) is int or mode.recorder else plain(dim)
    if not (mode.recorder and mode.recorder.is_step):
        return -1
    return CountedSize(dim.name, dim.operands) if is_counted(dim) else dim


def method(*aliases: str, reflected: str | None = None) -> Callable[[F], F]:
    """Make a function a method of Tensor too, under its own name and under `aliases`."""

    def attach(function: F) -> F:
        for name in (function.__name__, *aliases):
            setattr(Tensor, name, function)
        if reflected:
            setattr(Tensor, reflected, lambda x, y: function(y, x))
        return function

    return attach
