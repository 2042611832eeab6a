"""Every op goes through `apply`, which runs it or records it, and notes it for the gradient."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dpt.ir.dims import Symbol, same_shape
from dpt.ir.kinds import is_float
from dpt.ir.op import DType, Op, Type
from dpt.ir.program import Value
from dpt.ir.roles import Role
from dpt.ir.structural import CONSTANT, ITEM, SIZE
from dpt.ir.varying import derived
from dpt.tensor import dtypes, eager
from dpt.tensor.foreign import as_array, is_array
from dpt.tensor.lazy import Lazy, LazyResult, inputs_cut_by_rows
from dpt.tensor.mode import current_device, mode
from dpt.tensor.pending import finished
from dpt.tensor.ragged import Ragged, is_ragged
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Node, Strength, Tensor, TensorLike

T = TypeVar("T", bound=Tensor)
R = TypeVar("R")


def apply(op: Op, *inputs: Tensor, **attrs: Any) -> Tensor:
    if mode.recorder:
        (result,) = unobserved(_apply_all, op, inputs, attrs)
    else:
        (result,) = _apply_all(op, inputs, attrs)
    return result


def unobserved(function: Callable[..., R], *arguments: Any) -> R:
    """Call what runs none of the user's code, at full speed even while a step's body is watched."""
    recorder = mode.recorder
    if not (recorder and (call := recorder.call_unobserved)):
        return function(*arguments)
    try:
        recorder.call_unobserved = None  # nested calls have nothing to turn off
        return call(function, *arguments)
    finally:
        recorder.call_unobserved = call


def apply_all(op: Op, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
    return _apply_all(op, inputs, attrs)


def _apply_all(op: Op, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> list[Tensor]:
    recorder = mode.recorder
    if recorder:
        operands: list[Any] = [recorder.value_of(x) for x in inputs]
        kinds = _within_limit(op.result_types(operands, attrs))
        outputs: list[Any] = recorder.record_all(op, operands, attrs, kinds)
    elif mode.is_lazy and (lazy := _lazy_result(op, inputs, attrs)):
        return [Tensor(lazy, _strength(inputs, lazy.dtype))]
    else:
        device = current_device()
        operands = [x._operand(device) for x in inputs]
        kinds = _within_limit(op.result_types(operands, attrs))
        outputs = eager.run(device, op, operands, attrs, kinds)
        if mode.tape:
            operands, outputs = list(map(finished, operands)), list(map(finished, outputs))
            mode.tape.note(op, attrs, operands, outputs, device)
    results = [Tensor(data, _strength(inputs, data.dtype)) for data in outputs]
    for x, result in itertools.product(inputs, results):
        if x._lengths is not None and _keeps_rows(op, x, result):
            result._lengths = x._lengths

    has_rules = mode.grad_enabled and (op.gradients or op.pullback)
    if has_rules and any(is_float(kind.dtype) for kind in kinds):
        parents = tuple(
            _parent(x) if op.pullback or op.gradient(position) else None
            for position, x in enumerate(inputs)
        )
        if any(parent is not None for parent in parents):
            recorded = recorder.program.operations[-1] if recorder else None
            link(results, Node(op, attrs, (*outputs, *operands), parents, recorded))
    return results


def _lazy_result(op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Lazy | None:
    has_lazy_input = any(isinstance(x._data, Storage) and x._data.lazy for x in inputs)
    if op.several or not has_lazy_input or any(x._lengths is not None for x in inputs):
        return None
    if mode.grad_enabled and any(_parent(x) is not None for x in inputs):
        return None  # its gradient would need the elements
    device, operands = current_device(), [x._elements() for x in inputs]
    kind = op.result_type(operands, attrs)
    if (are_cut := inputs_cut_by_rows(op, operands, attrs, kind)) is None:
        return None
    operands = [
        operand if is_cut else x._array(device)
        for x, operand, is_cut in zip(inputs, operands, are_cut, strict=True)
    ]
    return LazyResult(op, operands, are_cut, attrs, kind, device)


def _within_limit(kinds: list[Type]) -> list[Type]:
    for shape, dtype in kinds if mode.bytes_left < math.inf else ():
        nbytes = math.prod(n for n in shape if isinstance(n, int)) * dtype.itemsize
        if nbytes > mode.bytes_left:
            raise ValueError(
                f"a result of shape {list(shape)} would take {nbytes:,} bytes, and memory_limit "
                f"leaves {max(mode.bytes_left, 0):,}"
            )
    return kinds


def link(results: Sequence[Tensor], node: Node) -> None:
    """Make `node` their origin. Each of several results gets a Node that leads to it."""
    if mode.tape and node.saved:
        node.saved = mode.tape.saving(node.saved)
    for position, result in enumerate(results):
        if is_float(result.dtype):
            result._origin, result._stop_gradient = node, False
            if node.op.several and node.saved:
                saved = (node.saved[position],)
                result._origin = Node(ITEM, {"position": position}, saved, (node,), None)


def _keeps_rows(op: Op, x: Tensor, result: Tensor) -> bool:
    rows, new_rows = x.dims[:1], result.dims[:1]
    return (
        x.ndim == result.ndim and same_shape(rows, new_rows) if op.elementwise else rows == new_rows
    )


def _strength(inputs: tuple[Tensor, ...], dtype: DType) -> Strength:
    """An index or a condition has no say in the type of the floats that it picks."""
    floats = [x._strength for x in inputs if is_float(x.dtype) and is_float(dtype)]
    return max(floats, default=None) or max([x._strength for x in inputs], default=Strength.TENSOR)


def _parent(x: Tensor) -> Node | Tensor | None:
    if mode.recorder and x in mode.recorder.origins:
        return mode.recorder.origins[x]
    if not is_float(x.dtype) or x.stop_gradient:
        return None
    return x if x._origin is None else x._origin


def operand_of(x: Tensor) -> Any:
    """Its array, or its value in the program being recorded."""
    return mode.recorder.value_of(x) if mode.recorder else x._array()


def alias(x: Tensor, is_tracked: bool) -> Tensor:
    """`x` as it is now, whatever is written to it later. This takes no op."""
    result = Tensor(operand_of(x), x._strength)
    result._shares_name = mode.recorder is not None
    if is_tracked and (origin := _parent(x)) is not None:
        result._origin, result._stop_gradient = origin, False
    return result


def constant(values: Any, dtype: DType, strength: Strength = Strength.TENSOR) -> Tensor:
    """A tensor with a copy of `values`."""
    if mode.recorder:
        result = apply(CONSTANT, value=derived(_array_of, values, dtype))
    else:
        result = Tensor(_array_of(values, dtype))
    result._strength = strength
    return result


def _array_of(values: Any, dtype: DType) -> np.ndarray:
    with np.errstate(over="ignore"):  # -1e9 is a fair way to write -inf in half precision
        return np.array(values, dtype)


def as_tensor(x: TensorLike) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Symbol):
        size = apply(SIZE, dim=x)
        size._strength = Strength.NUMBER
        return size
    if is_ragged(x):
        ragged = Ragged.of(x)
        tokens = as_tensor(ragged.tokens)
        tokens._lengths = constant(ragged.lengths, dtypes.int64)
        return tokens
    if isinstance(x, tuple | list) and x and isinstance(x[0], Tensor):
        raise TypeError(
            f"A {type(x).__name__} of tensors was given where one tensor belongs. Unpack it, as in "
            "`for (x,) in loader`, or join its tensors with dpt.stack."
        )
    try:
        array = derived(as_array, x)
    except ValueError as error:
        error.add_note("For samples of different lengths, pass a list of NumPy arrays.")
        raise
    strength = Strength.ARRAY if array.ndim or is_array(x) else Strength.NUMBER
    return constant(array, dtypes.as_dtype(array.dtype), strength)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Give `target` the elements of `source`, which has its shape and dtype."""
    target._catch_up()
    target._was_overwritten = True
    if mode.recorder:
        if target._shares_name:  # or the tensor that it was detached from would change too
            target._name = target._name or mode.recorder.fresh_name("detached")
        mode.recorder.assign(target, mode.recorder.value_of(source))
    elif isinstance(target._data, Scoped):
        target._data.store(global_scope(), source._array())
    elif isinstance(target._data, Storage):
        target._data.write(source._elements())
    else:
        target._data = Storage(source._array())


def mark(x: Tensor, role: Role) -> Tensor:
    """Tell the compiler what `x` is, if it is being recorded."""
    if isinstance(x._data, Value):
        x._data.mark(role)
    return x


def named_state(
    name: str, initial: ArrayLike, role: Role | None = None, strength: Strength = Strength.TENSOR
) -> Tensor:
    """A tensor that lasts from step to step, and belongs to no scope or start-up program."""
    state = Tensor(np.array(initial), strength)
    state._name, state._role = name, role
    state._persist()
    return state


def new_state(cls: type[T], name: str, kind: Type, initial: Callable[[], Tensor]) -> T:
    """A tensor that lasts from step to step. In a static program the start-up program fills it."""
    with mode.using(grad_enabled=False):
        recorder = mode.recorder
        state = cls(recorder.new_state(name, kind, initial) if recorder else initial()._elements())
    state._name = name
    state._persist()
    return state
