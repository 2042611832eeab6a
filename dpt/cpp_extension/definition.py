"""What custom ops have in common, whatever their language: the call, and the engine's rules."""

from __future__ import annotations

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from dpt.cpp_extension.failures import apply_checked, write_note
from dpt.cpp_extension.signature import Signature
from dpt.ir.dims import Shape, Symbol, same_shape, substitute
from dpt.ir.kinds import is_float, is_half
from dpt.ir.op import REGISTRY, Cut, DType, Op, Type
from dpt.ir.placement import PARTIAL
from dpt.ir.program import describe
from dpt.ops.casting import convert, promote, widened
from dpt.ops.creation import zeros_like
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor

GRAD = "@GRAD"
_ROWS = Symbol("rows")

Groups: TypeAlias = dict[str, list[Any]]
"""Arrays or their types, by name. An absent argument has none, and a list may have several."""


class Frame(NamedTuple):
    """The arguments of one run of a kernel."""

    is_backward: bool
    inputs: Groups
    outputs: Groups
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class _CustomOp(Op):
    """Its inputs end with a note and its results with a count: see failures.py."""

    owner: tuple[Definition, str] | None = None

    def __post_init__(self) -> None:
        REGISTRY[self.name] = self  # programs hold the op itself, so a newer one may take the name

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self.owner


class Definition(abc.ABC):
    """A subclass gives the kernels, and a way to be pickled."""

    def __init__(
        self,
        name: str,
        signature: str,
        has_backward: bool,
        row_wise: bool,
        whole: str | Iterable[str],
        summed: str | Iterable[str],
    ) -> None:
        self.__name__, self._signature = name, Signature(name, signature)
        self.__signature__ = self._signature.python
        self._has_backward, self._row_wise = has_backward, row_wise
        self._unsplit = self._names("whole", whole, self._signature.tensors)
        self._unsplit |= self._names("summed", summed, self._signature.outputs)
        self._forward = self._declare(f"custom.{name}", "_forward", self._pullback)
        self._backward = self._declare(f"custom.{name}.grad", "_backward", self._no_second_order)

    @abc.abstractmethod
    def _infer(self, inputs: Groups, attributes: Mapping[str, Any]) -> Sequence[Type | None]:
        """For each output its type, or None if it is like the first input."""

    @abc.abstractmethod
    def _run(self, xp: Any, frame: Frame) -> None:
        """Fill the outputs, which start as zeros."""

    @abc.abstractmethod
    def _describe(self, error: Exception) -> str:
        """The message that other workers get of an exception in `_run`."""

    def as_function(self) -> Any:
        """What users call."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._call(args, kwargs)

        call.__name__ = call.__qualname__ = self.__name__
        vars(call).update(__signature__=self.__signature__, _definition=self)
        return call

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        groups, attributes = self._signature.bind(args, kwargs)
        inputs = [as_tensor(x) for group in groups for x in group]
        floats = [x for x in inputs if is_float(x.dtype)]
        floats = promote(*floats) if floats else []
        computed = map(widened, floats)
        inputs = [next(computed) if is_float(x.dtype) else x for x in inputs]
        counts = tuple(map(len, groups))
        results = apply_checked(self._forward, *inputs, counts=counts, attributes=attributes)
        if floats and is_half(half := floats[0].dtype):
            results = [convert(y, half) if y.dtype == dtypes.float32 else y for y in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _names(self, option: str, given: str | Iterable[str], known: Iterable[str]) -> set[str]:
        names = set(given.replace(",", " ").split() if isinstance(given, str) else given)
        if names and not self._row_wise:
            raise ValueError(f"{self.__name__}: `{option}` is only for an op that is row_wise.")
        if unknown := names.difference(known):
            raise ValueError(
                f"{self.__name__}: `{option}` names {sorted(unknown)}; choose from {list(known)}."
            )
        return names

    def _declare(self, name: str, field: str, pullback: Any) -> Op:
        is_backward = field == "_backward"
        return _CustomOp(
            name,
            functools.partial(self._result_types, is_backward),
            functools.partial(self._kernel, is_backward),
            cuts=functools.partial(self._cuts, is_backward),
            several=True,
            pullback=pullback,
            waits=True,  # nothing says that the user's code can be replayed
            owner=(self, field),
        )

    # A program lists tensors flat, and `counts` says how many belong to each argument.

    def _layout(self, is_backward: bool, counts: Sequence[int]) -> list[dict[str, int]]:
        """How many tensors go by each name, among the inputs and among the outputs."""
        inputs = dict(zip(self._signature.tensors, counts, strict=True))
        outputs = dict.fromkeys(self._signature.outputs, 1)
        if not is_backward:
            return [inputs, outputs]
        # No row's gradient needs a sum over all rows, so no worker should have to wait for one.
        results = {name: 1 for name in outputs if name not in self._unsplit}
        return [inputs | results | _gradients(outputs), _gradients(inputs)]

    def _frame(
        self, is_backward: bool, inputs: Iterable[Any], outputs: Iterable[Any], attrs: Any
    ) -> Frame:
        taken, given = self._layout(is_backward, attrs["counts"])
        attributes = dict(attrs["attributes"])
        return Frame(is_backward, _grouped(inputs, taken), _grouped(outputs, given), attributes)

    def _by_rows(self, name: str) -> bool:
        return self._row_wise and name.removesuffix(GRAD) not in self._unsplit

    def _rows(self, inputs: Groups) -> Shape:
        """The size of the first axis of the inputs that go by rows, if they have one."""
        by_rows = [x for name, group in inputs.items() if self._by_rows(name) for x in group]
        if not all(same_shape(x.shape[:1], by_rows[0].shape[:1]) for x in by_rows):
            raise ValueError(
                f"it is row-wise, but {' and '.join(map(describe, by_rows))} differ in their rows. "
                "Declare an input that has no row for each sample as `whole`."
            )
        return by_rows[0].shape[:1] if by_rows else ()

    # The engine's rules.

    def _result_types(self, is_backward: bool, *inputs: Any, **attrs: Any) -> list[Type]:
        self._check_call(is_backward, inputs, attrs)
        frame = self._frame(False, inputs, (), attrs)
        self._infer(frame.inputs, frame.attributes)  # for its checks, which may need the real rows
        results = self._shard_types(False, inputs, attrs)
        if not is_backward:
            return results
        given = self._frame(True, inputs, (), attrs).inputs
        for name, kind in zip(self._signature.outputs, results, strict=False):
            for x in (*given.get(name, ()), *given[name + GRAD]):
                if x.dtype != kind.dtype or not same_shape(x.shape, kind.shape):
                    raise ValueError(f"{name} is {describe(kind)}, not {describe(x)}")
        return self._shard_types(True, inputs, attrs)

    def _check_call(self, is_backward: bool, inputs: Sequence[Any], attrs: Any) -> None:
        """A saved model may have been made with another version of the op."""
        signature = self._signature
        try:
            counts, attributes = attrs["counts"], dict(attrs["attributes"])
            fits = (
                len(attrs) == 2
                and all(
                    a.allows(n) for a, n in zip(signature.tensors.values(), counts, strict=True)
                )
                and len(inputs) == sum(self._layout(is_backward, counts)[0].values()) + 1
                and inputs[-1].dtype == dtypes.uint8
                and not any(is_half(x.dtype) for x in inputs)
                and attributes.keys() == signature.attributes.keys()
                and all(signature.attribute(*item) is not None for item in attributes.items())
            )
        except (KeyError, TypeError, ValueError):
            fits = False
        if not fits:
            raise ValueError(f"its arguments do not fit the signature {self.__signature__}")

    def _shard_types(self, is_backward: bool, inputs: Sequence[Any], attrs: Any) -> list[Type]:
        """The rule is not told the number of rows, so what it allows holds in every shard."""
        frame = self._frame(False, inputs, (), attrs)
        kinds = [Type(x.shape, x.dtype) for x in flat(frame.inputs)]
        failures = Type((), float_type(frame.inputs))
        if is_backward:
            return [*kinds, failures]
        rows = self._rows(frame.inputs)
        masked = {
            name: [
                Type((_ROWS, *x.shape[1:]) if rows and self._by_rows(name) else x.shape, x.dtype)
                for x in group
            ]
            for name, group in frame.inputs.items()
        }
        inferred = self._infer(masked, frame.attributes)
        results = []
        for name, kind in zip(self._signature.outputs, inferred, strict=True):
            if (kind := kind or next(iter(flat(masked)), None)) is None:
                raise ValueError(f"with no input to go by, shape inference must set {name}")
            if any(isinstance(dim, int) and dim < 0 for dim in kind.shape):
                raise ValueError(f"shape inference gave {name} the shape {list(kind.shape)}")
            results.append(self._with_rows(name, kind, rows) if rows else kind)
        return [*results, failures]

    def _with_rows(self, name: str, kind: Type, rows: Shape) -> Type:
        first = (_ROWS,) if self._by_rows(name) else ()
        rest = kind.shape[len(first) :]
        if kind.shape[: len(first)] != first or substitute(rest, {_ROWS: 0}) != rest:
            raise ValueError(
                f"it is row-wise, but {name} is {describe(kind)}. An output needs the rows as its "
                "first axis only, or, if it is declared as `summed`, not at all."
            )
        return Type((*rows[: len(first)], *rest), kind.dtype)

    def _kernel(self, is_backward: bool, xp: Any, *arrays: Any, **attrs: Any) -> list[Any]:
        results = [xp.zeros(*kind) for kind in self._shard_types(is_backward, arrays, attrs)]
        frame, note = self._frame(is_backward, arrays, results, attrs), arrays[-1]
        try:
            if self._rows(frame.inputs) != (0,):
                self._run(xp, frame)
        except Exception as error:  # the user's code may raise anything
            if not note.size:
                raise
            write_note(xp, note, self._describe(error))
            results[-1].fill(1)
        return results

    def _cuts(self, is_backward: bool, results: Any, *inputs: Any, **attrs: Any) -> Iterator[Cut]:
        frame = self._frame(is_backward, inputs, results, attrs)
        if self._rows(frame.inputs):
            taken, given = (
                [0 if self._by_rows(name) else None for name in groups for _ in groups[name]]
                for groups in (frame.inputs, frame.outputs)
            )
            yield Cut((*taken, None), (*(PARTIAL if x is None else x for x in given), PARTIAL))

    def _pullback(
        self, gs: Sequence[Tensor | None], results: Sequence[Tensor], *inputs: Tensor, **attrs: Any
    ) -> list[Tensor | None]:
        if not self._has_backward:
            raise RuntimeError(
                f"{self.__name__} declares no backward, but a gradient is wanted through it. "
                "Declare one, or detach its inputs."
            )
        named = zip(self._signature.outputs, results, strict=False)
        kept = [y for name, y in named if name not in self._unsplit]
        seeds = [zeros_like(y) if g is None else g for g, y in zip(gs[:-1], results, strict=False)]
        return [*apply_checked(self._backward, *inputs[:-1], *kept, *seeds, **attrs), None]

    def _no_second_order(self, *args: Any, **attrs: Any) -> list[Tensor]:
        raise RuntimeError(f"The gradient of the custom op {self.__name__} has no gradient itself.")


def flat(groups: Groups) -> list[Any]:
    return [x for group in groups.values() for x in group]


def float_type(inputs: Groups) -> DType:
    """The type that an op computes in."""
    return next((x.dtype for x in flat(inputs) if is_float(x.dtype)), dtypes.float32)


def _grouped(items: Iterable[Any], counts: Mapping[str, int]) -> Groups:
    rest = iter(items)
    return {name: list(itertools.islice(rest, count)) for name, count in counts.items()}


def _gradients(counts: Mapping[str, int]) -> dict[str, int]:
    return {name + GRAD: count for name, count in counts.items()}
