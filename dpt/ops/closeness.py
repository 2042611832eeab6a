"""Whether two tensors hold the same numbers, or nearly so."""

from dpt.ir.dims import same_shape
from dpt.ops.casting import detach, promote, widened
from dpt.ops.creation import to_tensor
from dpt.ops.logic import equal, isfinite, isnan
from dpt.ops.reductions import all
from dpt.ops.shapes import reshape_exactly
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method


@method()
def isclose(
    x: TensorLike, y: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(x - y) <= atol + rtol * abs(y)`. An infinity is close only to itself."""
    x, y = (widened(detach(z)) for z in promote(x, y, at_least="f"))
    close = (x == y) | (isfinite(y) & (abs(x - y) <= atol + rtol * abs(y)))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@method()
def allclose(
    x: TensorLike, y: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return all(isclose(x, y, rtol, atol, equal_nan))


@method()
def equal_all(x: TensorLike, y: TensorLike) -> Tensor:
    """Whether the shapes and all elements are equal."""
    x, y = as_tensor(x), as_tensor(y)
    if not same_shape(x.dims, y.dims):
        return to_tensor(False)
    return all(equal(x, reshape_exactly(y, x.dims)))
