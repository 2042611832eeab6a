"""Creates parameters, in eager code and in static programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from numpy.typing import DTypeLike

from dpt import unique_name
from dpt.ir.op import Type
from dpt.ir.program import describe
from dpt.nn.initializer import Initializer, chosen
from dpt.ops.axes import as_shape, takes_list
from dpt.runtime.tracing.tracer import untraceable
from dpt.tensor import dtypes
from dpt.tensor.dispatch import new_state
from dpt.tensor.mode import mode
from dpt.tensor.tensor import Parameter, Tensor


@dataclass
class ParamAttr:
    """Settings for one parameter, which a layer takes as `weight_attr` or `bias_attr`.

    Args:
        name: Its name. Within one static program, those of the same name are the same parameter.
        initializer: What gives its first values, in place of the layer's own choice.
        learning_rate: A factor on the optimizer's rate.
        regularizer: Takes the place of the optimizer's weight decay.
        trainable: False, to freeze it.
        need_clip: If False, the optimizer's `grad_clip` neither counts nor changes its gradient.

    Example:
        >>> ones = dpt.ParamAttr(initializer=nn.initializer.Constant(1.0), learning_rate=0.1)
        >>> nn.Linear(1, 2, weight_attr=ones).weight.tolist()
        [[1.0, 1.0]]
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: Callable[[Tensor], Tensor] | None = None
    trainable: bool = True
    need_clip: bool = field(default=True, kw_only=True)

    @staticmethod
    def _of(attr: ParamAttrLike) -> ParamAttr:
        if isinstance(attr, ParamAttr):
            return attr
        if isinstance(attr, Initializer):
            return ParamAttr(initializer=attr)
        if isinstance(attr, str):
            return ParamAttr(name=attr)
        if attr is None or attr is True:
            return ParamAttr()
        raise TypeError(f"Expected a ParamAttr, an initializer or a name, not {attr!r}.")


ParamAttrLike: TypeAlias = ParamAttr | Initializer | str | bool | None


@takes_list("shape")
def create_parameter(
    shape: Sequence[int],
    dtype: DTypeLike | None,
    name: str | None = None,
    attr: ParamAttrLike = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    """A new trainable tensor that belongs to no layer yet.

    Args:
        shape: A list of sizes.
        dtype: A float type.
        name: Its name, unless `attr` is given.
        attr: A `ParamAttr` or an initializer.
        is_bias: Whether it starts at 0 by default, and not as `XavierUniform` draws it.
        default_initializer: What gives its first values if `attr` does not.

    Example:
        >>> dpt.create_parameter([2], "float32", is_bias=True).tolist()
        [0.0, 0.0]
    """
    settings = ParamAttr._of(name if attr is None else attr)
    return new_parameter("parameter", shape, dtype, settings, is_bias, default_initializer)


def new_parameter(
    stem: str,
    shape: Sequence[int],
    dtype: DTypeLike | None,
    attr: ParamAttr,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    recorder = mode.recorder
    if recorder and recorder.is_step:
        raise untraceable("A parameter is created here", "Build layers outside the step.")
    name = attr.name or unique_name.generate(stem)
    kind = Type(as_shape(shape), dtypes.as_dtype(dtype))
    if recorder and isinstance(shared := recorder.state.get(name), Parameter):
        if (shared.dims, shared.dtype) != kind:
            raise ValueError(
                f"{name!r} is {describe(shared._data)}; it cannot be {describe(kind)}."
            )
        return shared

    fill = chosen(attr.initializer, default_initializer, is_bias)
    parameter = new_state(
        Parameter, name, kind, lambda: fill._first_values(name, tuple(shape), kind.dtype)
    )
    parameter.trainable = attr.trainable
    parameter.optimize_attr = {"learning_rate": attr.learning_rate}
    parameter.regularizer = attr.regularizer
    parameter.need_clip = attr.need_clip
    if recorder:
        recorder.value_of(parameter)  # so that the program lists it even if it is never used
    return parameter
