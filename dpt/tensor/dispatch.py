"""Every op goes through `apply`, which runs it or records it, and notes it for the gradient."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dpt.ir.dims import Symbol, same_shape
from dpt.ir.op import DType, Op, Type
from dpt.ir.program import Value
from dpt.ir.structural import CONSTANT, SIZE
from dpt.tensor import dtypes
from dpt.tensor.mode import mode, user_line
from dpt.tensor.ragged import Ragged, is_ragged
from dpt.tensor.scope import Scoped, global_scope
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Firmness, Node, Tensor, TensorLike

T = TypeVar("T", bound=Tensor)


def apply(op: Op, *inputs: Tensor, **attrs: Any) -> Tensor:
    recorder = mode.recorder
    operands: list[Any] = [recorder.value_of(x) if recorder else x._read() for x in inputs]
    kind = op.result_type(operands, attrs)
    data: Value | np.ndarray
    if recorder:
        data = recorder.record(op, operands, attrs, kind)
    else:
        data = op.evaluate(operands, attrs, kind.dtype)
    result = Tensor(data, _firmness(inputs, kind.dtype))
    for x in inputs:
        if x._lengths is not None and _keeps_rows(op, x, result):
            result._lengths = x._lengths

    if mode.grad_enabled and op.gradients and kind.dtype.kind == "f":
        parents = tuple(
            _parent(x) if op.gradient(position) else None for position, x in enumerate(inputs)
        )
        if any(parent is not None for parent in parents):
            source = user_line() if recorder else None
            result._origin = Node(op, attrs, (data, *operands), parents, source)
            result._stop_gradient = False
    return result


def _keeps_rows(op: Op, x: Tensor, result: Tensor) -> bool:
    rows, new_rows = x.dims[:1], result.dims[:1]
    return (
        x.ndim == result.ndim and same_shape(rows, new_rows) if op.elementwise else rows == new_rows
    )


def _firmness(inputs: tuple[Tensor, ...], dtype: DType) -> Firmness:
    """An index or a condition has no say in the type of the floats that it picks."""
    floats = [x._firmness for x in inputs if x.dtype.kind == "f" == dtype.kind]
    return max(floats, default=None) or max([x._firmness for x in inputs], default=Firmness.TENSOR)


def _parent(x: Tensor) -> Node | Tensor | None:
    if mode.recorder and x in mode.recorder.origins:
        return mode.recorder.origins[x]
    if x.dtype.kind != "f" or x.stop_gradient:
        return None
    return x if x._origin is None else x._origin


def constant(values: Any, dtype: DType, firmness: Firmness = Firmness.TENSOR) -> Tensor:
    """A tensor with a copy of `values`."""
    with np.errstate(over="ignore"):  # -1e9 is a fair way to write -inf in half precision
        array = np.array(values, dtype)
    result = apply(CONSTANT, value=array) if mode.recorder else Tensor(array)
    result._firmness = firmness
    return result


def as_tensor(x: TensorLike) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Symbol):
        size = apply(SIZE, dim=x)
        size._firmness = Firmness.NUMBER
        return size
    if is_ragged(x):
        ragged = Ragged.of(x)
        tokens = as_tensor(ragged.tokens)
        tokens._lengths = constant(ragged.lengths, dtypes.int64)
        return tokens
    array = np.asarray(x)
    firmness = Firmness.ARRAY if array.ndim or isinstance(x, np.ndarray) else Firmness.NUMBER
    return constant(array, dtypes.as_dtype(array.dtype), firmness)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Give `target` the elements of `source`, which has its shape and dtype."""
    if mode.recorder:
        mode.recorder.assign(target, mode.recorder.value_of(source))
    elif isinstance(target._data, Scoped):
        target._data.store(global_scope(), source._read())
    elif isinstance(target._data, Storage):
        target._data.write(source._read())
    else:
        target._data = Storage(source._read())


def new_state(cls: type[T], name: str, kind: Type, initial: Callable[[], Tensor]) -> T:
    """A tensor that lasts from step to step. In a static program the start-up program fills it."""
    with mode.using(grad_enabled=False):
        recorder = mode.recorder
        state = cls(recorder.new_state(name, kind, initial) if recorder else initial()._read())
    state._name, state.persistable = name, True
    return state
