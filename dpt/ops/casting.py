"""Changes of type, the rules for mixing types, and the ops that pass a value through unchanged."""

import functools

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.kinds import is_float, is_half, kind_of
from dpt.ir.op import Draw, DType, Op, Sample, Type
from dpt.ops.families import elementwise
from dpt.tensor import dtypes
from dpt.tensor.dispatch import apply, as_tensor, constant
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Strength, Tensor, TensorLike, method
from dpt.tensor.views import view

CAST = elementwise(
    "cast",
    lambda xp, x, dtype: x.astype(dtype),
    "x",
    lambda g, result, x, dtype: convert(g, x.dtype),
    dtype=lambda dtype: dtype,
    onnx=lambda graph, y, x, dtype: graph.cast(x, dtype),
    sample_attrs={"dtype": dtypes.float64},
)
COPY = elementwise("copy", lambda xp, x: x, "x", lambda g, result, x: g, onnx="Identity")
SETTLE = Op(
    "settle",
    lambda x: Type(x.shape, x.dtype),
    lambda xp, x: x,
    view=True,
    onnx="Identity",
    samples=[Sample(Draw((5, 3)))],
)

_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2}


@method("astype")
def cast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """`x` converted to `dtype`, such as "float32". It is a new tensor even if the type is the same.

    Example:
        >>> dpt.to_tensor([1.7, -1.7]).astype("int64").tolist()
        [1, -1]
    """
    result = coerce(x, dtype)
    return clone(x) if result is x else result


def coerce(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """An explicit cast that may return `x` itself."""
    x, dtype = as_tensor(x), dtypes.as_dtype(dtype)
    if x.dtype == dtype and x._strength == Strength.TENSOR:
        return x
    result = apply(CAST, x, dtype=dtype)
    result._strength = Strength.TENSOR
    return result


@method()
def clone(x: TensorLike) -> Tensor:
    """A new tensor with the same elements, through which gradients flow."""
    return apply(COPY, as_tensor(x))


@method()
@view(detaches=True)
def detach(x: TensorLike) -> Tensor:
    """A new tensor with the same elements, through which no gradient flows."""
    x = as_tensor(x)
    detached = Tensor(mode.recorder.value_of(x) if mode.recorder else x._elements(), x._strength)
    detached._lengths = x._lengths
    if mode.recorder:
        detached._shares_name = True
    return detached


def settle(x: Tensor) -> Tensor:
    """`x`, with any sum over workers taken here and not carried into later arithmetic."""
    return apply(SETTLE, x)


def widened(x: Tensor) -> Tensor:
    """In at least single precision, for a calculation whose steps could overflow half."""
    return convert(x, np.promote_types(x.dtype, dtypes.float32))


def as_double(x: Tensor) -> Tensor:
    return convert(x, dtypes.float64)


def convert(x: Tensor, dtype: DType) -> Tensor:
    """An implicit cast, which does not make the type any stronger."""
    return x if x.dtype == dtype else apply(CAST, x, dtype=dtype)


def as_float(x: TensorLike) -> Tensor:
    return promote(x, at_least="f")[0]


def as_precise(x: TensorLike) -> Tensor:
    """For a function that 16 bits do not suit. Under `auto_cast` its result is float32."""
    x = as_tensor(x)
    return widened(x) if mode.precision and is_half(x.dtype) else x


def promote(*operands: TensorLike, at_least: str = "b") -> list[Tensor]:
    """The operands as tensors of one type, whose kind is at least "b"ool, "i"nteger or "f"loat.

    Numbers yield to arrays and tensors. So does the float type of an array to that of a tensor,
    which lets NumPy's float64 feed a float32 model.
    """
    items = [x if isinstance(x, bool | int | float) else as_tensor(x) for x in operands]
    votes = [
        (x.dtype, x._strength)
        if isinstance(x, Tensor)
        else (np.dtype(x.__class__), Strength.NUMBER)
        for x in items
    ]
    dtype = _elect(tuple(votes), _KIND_ORDER[at_least], dtypes.as_dtype(None))
    promoted = [
        convert(x, dtype) if isinstance(x, Tensor) else constant(x, dtype, Strength.NUMBER)
        for x in items
    ]
    # A mask or an integer tensor had no say in the float type, so it does not make it stronger.
    if strongest := max((strength for own, strength in votes if is_float(own)), default=None):
        for x, (own, strength) in zip(promoted, votes, strict=True):
            if not is_float(own):
                x._strength = min(strength, strongest)
    return promoted


@functools.lru_cache(maxsize=1024)
def _elect(votes: tuple[tuple[DType, Strength], ...], least_kind: int, default: DType) -> DType:
    kind = max(least_kind, *(_KIND_ORDER[kind_of(dtype)] for dtype, _ in votes))
    if all(strength == Strength.NUMBER for _, strength in votes):
        return (dtypes.bool_, dtypes.int64, dtypes.float64)[kind]
    voters = [v for v in votes if _KIND_ORDER[kind_of(v[0])] == kind and v[1] > Strength.NUMBER]
    if not voters:
        return (dtypes.bool_, dtypes.int64, default)[kind]
    if kind == _KIND_ORDER["f"]:
        strongest = max(strength for _, strength in voters)
        voters = [vote for vote in voters if vote[1] == strongest]
    return np.result_type(*(dtype for dtype, _ in voters))
