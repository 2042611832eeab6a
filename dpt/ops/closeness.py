"""Whether two tensors hold the same numbers, or nearly so."""

from dpt.ir.dims import derive, same_shape
from dpt.ir.kinds import is_float
from dpt.ops.casting import convert, detach, promote, widened
from dpt.ops.creation import size_of, to_tensor
from dpt.ops.logic import equal, isfinite, isnan
from dpt.ops.reductions import all
from dpt.ops.slicing import narrow
from dpt.tensor import dtypes
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def isclose(
    x: TensorLike, y: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `abs(x - y) <= atol + rtol * abs(y)`, at each element.

    An infinity is close only to itself, and a NaN only to a NaN, if `equal_nan`.
    """
    x, y = (
        widened(z) if is_float(z.dtype) else convert(z, dtypes.float64)
        for z in map(detach, promote(x, y))
    )
    close = (x == y) | (isfinite(y) & (abs(x - y) <= atol + rtol * abs(y)))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@method()
def allclose(
    x: TensorLike, y: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds at all elements, as a boolean tensor."""
    return all(isclose(x, y, rtol, atol, equal_nan))


@method()
def equal_all(x: TensorLike, y: TensorLike) -> Tensor:
    """Whether the shapes and all elements are equal, as a boolean tensor."""
    x, y = as_tensor(x), as_tensor(y)
    if not same_shape(x.dims, y.dims):
        return to_tensor(False)
    same_sizes = to_tensor(True)
    for axis, (left, right) in enumerate(zip(x.dims, y.dims, strict=True)):
        if left != right:  # only a run can tell, and it must survive their being different
            same_sizes = same_sizes & equal(size_of(left), size_of(right))
            x, y = (narrow(z, axis, 0, derive("min", left, right)) for z in (x, y))
    return same_sizes & all(equal(x, y))
