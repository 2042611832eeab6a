"""The declaration of an op: everything that any part of the engine needs to know about it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from dpt.ir.dims import Shape
from dpt.ir.kinds import DType as DType
from dpt.ir.kinds import is_half
from dpt.ir.placement import Partial

GradientRule: TypeAlias = Callable[..., Any]
Joint: TypeAlias = int | Partial | None
"""The axis along which pieces join, PARTIAL if they add up, or None if they are equal."""

REGISTRY: dict[str, Op] = {}


class Typed(Protocol):
    """An array, a value or a Type."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Type(NamedTuple):
    shape: Shape
    dtype: DType


class Cut(NamedTuple):
    """One way to compute an op in independent pieces."""

    inputs: tuple[int | None, ...]
    """The axis along which each input is cut, or None if every piece needs all of it."""
    output: Joint | tuple[Joint, ...]
    """How the pieces' results make the whole. An op with several results gives one for each."""
    by_sample: bool = False
    """Some of these axes run over a ragged batch's samples, and the others over its tokens."""

    @property
    def outputs(self) -> tuple[Joint, ...]:
        return self.output if isinstance(self.output, tuple) else (self.output,)


class Linear(enum.Enum):
    """Which inputs may be sums that are still to be taken."""

    JOINTLY = enum.auto()
    """All at once: f(a + b, c + d) = f(a, c) + f(b, d)."""
    IN_EACH = enum.auto()
    """Any one: f(a + b, c) = f(a, c) + f(b, c), and likewise for the second."""
    IN_FIRST = enum.auto()


class Draw(NamedTuple):
    """Describes a sample input: uniform between `low` and `high`."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    kind: type = float


class Sample:
    """Inputs and attributes on which the registry-wide tests try an op."""

    def __init__(self, *inputs: Draw, **attrs: Any) -> None:
        self.inputs = inputs
        self.attrs = attrs


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Constructing an Op registers it. Attributes reach every rule as keyword arguments.

    An attribute named `shape` must be the result's shape: in a shard it becomes the shard's.
    """

    name: str
    infer: Callable[..., Any] | None = None
    """(*inputs) -> the result's Type. Raises ValueError for inputs that do not fit."""
    kernel: Callable[..., Any] | None = None
    """(xp, *arrays) -> array, where xp is NumPy or a module like it. The reference for the rest."""
    gradients: Sequence[GradientRule | None] | Callable[[int], GradientRule] = ()
    """For each input, (g, result, *inputs) -> its gradient, in terms of other ops."""
    cuts: Callable[..., Iterable[Cut]] | None = None
    """(result, *inputs) -> the ways to shard it. With none that fits, its inputs are gathered."""
    linear: Linear | None = None
    expression: str | None = None
    """C for one element, in terms of x, y and z. It lets the op fuse with its neighbours."""
    folds: Op | None = None
    """For a reduction over `axes`: the elementwise op that combines two elements."""
    identity: Callable[[DType], Any] | None = None
    """For a reduction: its result on no elements."""
    elementwise: bool = False
    several: bool = False
    """It has a list of results: `infer` and `kernel` return one, and `cuts` is given one."""
    pullback: Callable[..., Sequence[Any]] | None = None
    """(gs, results, *inputs) -> all inputs' gradients, or None for those with none.

    An op with `several` results needs it. One that the loss does not use has None in `gs`.
    """
    view: bool = False
    """The kernel returns a view of its first input."""
    updates: bool = False
    """The kernel writes into its first input and returns it. It is given a copy if need be."""
    effect: bool = False
    """It must run even if nothing uses its result."""
    waits: bool = False
    """Its kernel reads elements back from a device, so a GPU cannot replay it from a graph."""
    measures: bool = False
    """It binds the symbols in its attribute `dims`, so whatever uses one of them needs it."""
    onnx: str | Callable[..., Any] | None = None
    """The ONNX op that takes the same inputs, or a function that builds its equal."""
    samples: Sequence[Sample] = ()
    tensor_attrs: Sequence[str] = ()
    """The attributes that users may give as tensors. Those become inputs: see `from_input`."""

    def __post_init__(self) -> None:
        if REGISTRY.setdefault(self.name, self) is not self:
            raise ValueError(f"An op named {self.name!r} exists already.")

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run surely gives the same results, and does nothing else."""
        return self.kernel is not None and not (self.effect or self.waits or self.measures)

    def gradient(self, position: int) -> GradientRule | None:
        if callable(self.gradients):
            return self.gradients(position)
        return self.gradients[position] if position < len(self.gradients) else None

    def result_type(self, inputs: Sequence[Typed], attrs: dict[str, Any]) -> Type:
        (kind,) = self.result_types(inputs, attrs)
        return kind

    def result_types(self, inputs: Sequence[Typed], attrs: dict[str, Any]) -> list[Type]:
        assert self.infer is not None, f"{self.name} is given its type by whoever emits it"
        for key, item in attrs.items():
            if _is_tensor(item) or (type(item) is list and any(map(_is_tensor, item))):
                raise TypeError(
                    f"{self.name}: {key} cannot be a tensor, since it must be known before the "
                    "program runs. Pass a Python value."
                )
        try:
            inferred = self.infer(*inputs, **attrs)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return list(inferred) if self.several else [inferred]

    def evaluate(self, arrays: Sequence[np.ndarray], attrs: dict[str, Any], dtype: DType) -> Any:
        return self.evaluate_all(np, arrays, attrs, [dtype])[0]

    def evaluate_all(
        self, xp: Any, arrays: Sequence[Any], attrs: dict[str, Any], dtypes: Sequence[DType]
    ) -> list[Any]:
        """Run the array kernel, computing half precision in single."""
        assert self.kernel is not None, f"{self.name} is carried out by the runtime"
        if not self.view:
            arrays = [a.astype(np.float32) if is_half(a.dtype) else a for a in arrays]
        if self.updates:
            arrays = [arrays[0].copy(), *arrays[1:]]
        with np.errstate(all="ignore"):
            results = self.kernel(xp, *arrays, **attrs)
            return list(map(xp.asarray, results if self.several else [results], dtypes))

    def __reduce__(self) -> tuple[Any, ...]:
        return _lookup, (self.name,)

    def __repr__(self) -> str:
        return self.name


def from_input(position: int) -> str:
    """Stands for that input in an attribute. It is text, which passes and files leave alone."""
    return f"#{position}"


def with_inputs(attribute: Any, inputs: Sequence[Any]) -> Any:
    """One of an op's `tensor_attrs`, with each `from_input` replaced by that input."""
    if isinstance(attribute, tuple):
        return [with_inputs(part, inputs) for part in attribute]
    return inputs[int(attribute[1:])] if isinstance(attribute, str) else attribute


def attr_accepts_tensor(op_type: str, attr_name: str) -> bool:
    """Whether that attribute of that op may be computed at run time."""
    if op_type not in REGISTRY:
        raise ValueError(f"There is no op named {op_type!r}. print(program) shows ops' names.")
    op = REGISTRY[op_type]
    known = sorted({key for sample in op.samples for key in sample.attrs})
    if op.samples and attr_name not in known:  # only samples show what attributes an op has
        raise ValueError(f"{op_type} has no attribute {attr_name!r}; its attributes are {known}.")
    return attr_name in op.tensor_attrs


def _is_tensor(item: object) -> bool:
    return hasattr(type(item), "stop_gradient")  # Tensor belongs to a higher layer


def _lookup(name: str) -> Op:
    return REGISTRY[name]
