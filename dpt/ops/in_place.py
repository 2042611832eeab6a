"""The in-place forms of functions, such as `x.clip_(0, 1)`."""

from dpt.ops.arithmetic import clip
from dpt.ops.assignment import assign, define_in_place
from dpt.ops.casting import convert
from dpt.ops.functions import exp, sqrt, tanh
from dpt.ops.logic import masked_fill
from dpt.ops.scatter import index_add, index_fill, index_put, put_along_axis, scatter
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.tensor import Tensor, TensorLike, method
from dpt.tensor.views import writes

_SCATTERS = (scatter, index_add, index_fill, index_put, put_along_axis)
for function in (clip, exp, sqrt, tanh, masked_fill, *_SCATTERS):
    define_in_place(f"{function.__name__}_", function)


@method()
@writes("x")
def increment(x: Tensor, value: TensorLike = 1.0) -> Tensor:
    """Add `value` to a tensor of one element, in place and in its own type, and return it."""
    if not isinstance(x, Tensor) or x.size != 1:
        raise ValueError("increment changes a tensor of one element. For others, use add_.")
    return assign(x + convert(as_tensor(value), x.dtype), x)
