"""Layers as functions that create their own parameters, for static programs."""

import functools
import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from dpt import unique_name
from dpt.nn import functional
from dpt.nn.parameters import ParamAttr, ParamAttrLike, new_parameter
from dpt.ops.arithmetic import add
from dpt.ops.axes import one_axis
from dpt.ops.sequences import sequence_pool
from dpt.ops.shapes import flatten
from dpt.static.program import static_recorder
from dpt.tensor.tensor import Tensor

__all__ = ["embedding", "fc", "sequence_pool"]


def fc(
    x: Tensor | Sequence[Tensor],
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: ParamAttrLike | Sequence[ParamAttrLike] = None,
    bias_attr: ParamAttrLike = None,
    activation: str | None = None,
    name: str | None = None,
) -> Tensor:
    """A dense layer on the axes after the first `num_flatten_dims`.

    Several inputs get a weight each, and their products are added. `activation` names a function
    of `dpt.nn.functional`.
    """
    static_recorder("static.nn.fc")
    if activation is not None and activation not in functional.__all__:
        raise ValueError(f"fc: dpt.nn.functional has no activation named {activation!r}.")
    inputs = [x] if isinstance(x, Tensor) else list(x)
    is_list = isinstance(weight_attr, list | tuple)
    attrs: Sequence[ParamAttrLike] = weight_attr if is_list else [weight_attr] * len(inputs)  # type: ignore[assignment, list-item]
    if len(attrs) != len(inputs) or not inputs:
        raise ValueError(f"fc: {len(inputs)} inputs do not pair up with {len(attrs)} weight_attr.")
    layer = name or unique_name.generate("fc")
    products = []
    for features, attr in zip(inputs, attrs, strict=True):
        axis = one_axis(num_flatten_dims, features.ndim)
        if -1 in features.shape[axis:]:
            raise ValueError(f"fc: the sizes of {features.shape} from axis {axis} must be known.")
        shape = [math.prod(features.shape[axis:]), size]
        weight = new_parameter(f"{layer}.w", shape, features.dtype, ParamAttr._of(attr))
        products.append(flatten(features, axis) @ weight)
    result = functools.reduce(add, products)
    if bias_attr is not False:
        attr = ParamAttr._of(bias_attr)
        result = result + new_parameter(f"{layer}.b", [size], result.dtype, attr, is_bias=True)
    return getattr(functional, activation)(result) if activation else result


def embedding(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    *,
    padding_idx: int | None = None,
    param_attr: ParamAttrLike = None,
    dtype: DTypeLike = "float32",
) -> Tensor:
    """Look ids up in a new table of `size`, [rows, width]. See `nn.functional.embedding`."""
    static_recorder("static.nn.embedding")
    stem = f"{unique_name.generate('embedding')}.w"
    table = new_parameter(stem, size, dtype, ParamAttr._of(param_attr))
    return functional.embedding(input, table, padding_idx, is_sparse)
