"""Giving an existing tensor new elements. A program sees this as a new version of the variable."""

from collections.abc import Callable

from dpt.ir.dims import same_shape
from dpt.ir.kinds import is_float
from dpt.ir.program import Value
from dpt.ops.arithmetic import add, divide, multiply, scale, subtract
from dpt.ops.casting import clone, coerce, detach
from dpt.ops.creation import full_like, to_tensor
from dpt.ops.distances import lerp
from dpt.ops.shapes import reshape_exactly
from dpt.spellings.keywords import explaining_keywords
from dpt.tensor.dispatch import _parent, as_tensor, overwrite
from dpt.tensor.mode import mode
from dpt.tensor.recorder import Recorder
from dpt.tensor.tensor import Node, Tensor, TensorLike, method
from dpt.tensor.views import writes


@writes("output")
def assign(x: TensorLike, output: Tensor | None = None) -> Tensor:
    """A copy of `x`: in a new tensor, or in `output`."""
    if output is None:
        return clone(x) if isinstance(x, Tensor) else to_tensor(x)
    source = clone(_fitted(output, x))
    overwrite(output, source)
    if _is_state(output) or not mode.grad_enabled:  # gradients go on flowing as they did
        return output
    if mode.recorder and not isinstance(output._data, Value):
        mode.recorder.origins[output] = source._origin
    else:
        output._origin, output._stop_gradient = source._origin, source._stop_gradient
    return output


def _recorder_for(*operands: TensorLike) -> Recorder[Tensor] | None:
    """While a static program is being built, loading weights still happens at once."""
    recorder = mode.recorder
    is_recorded = any(isinstance(getattr(x, "_data", None), Value) for x in operands)
    return recorder if recorder and (recorder.is_step or is_recorded) else None


@method()
@writes("x", returns_it=False, recorder_for=_recorder_for)
def set_value(x: Tensor, value: TensorLike) -> None:
    """Replace the elements with `value`, of the same shape. Gradients are left out of it."""
    with mode.using(recorder=_recorder_for(x, value)):
        overwrite(x, _detached_like(x, value))


# With no frame of dpt's in between, a lost `z[0].data = value` is warned of as the user's write.
Tensor.data = vars(Tensor)["data"].setter(set_value)  # type: ignore[method-assign]


@method()
def _detached_like(x: Tensor, value: TensorLike) -> Tensor:
    with mode.using(recorder=_recorder_for(x, value)):
        return detach(_fitted(x, value))


def _is_state(x: Tensor) -> bool:
    return x.persistable or (x.is_leaf and not x.stop_gradient)


@method()
def _fitted(target: Tensor, value: TensorLike) -> Tensor:
    source = as_tensor(value)
    if not same_shape(source.dims, target.dims):
        raise ValueError(
            f"Cannot put a value of shape {source.shape} into {target.name!r}, "
            f"whose shape is {target.shape}."
        )
    return reshape_exactly(coerce(source, target.dtype), target.dims)


def _is_being_trained(x: Tensor) -> bool:
    return mode.grad_enabled and x.is_leaf and not x.stop_gradient


def _check_in_place(target: Tensor, *operands: TensorLike) -> None:
    """A trainable leaf stays a leaf, so the gradient of what is put into it would be lost."""
    if not _is_being_trained(target):
        return
    if any(isinstance(x, Tensor) and not x.stop_gradient for x in operands):
        raise ValueError(
            f"{target.name!r} is a trainable leaf, so no gradient can flow through a change to it "
            "in place. Change a clone() of it, or do this under dpt.no_grad()."
        )


@method()
def _check_gradient_is_kept(target: Tensor, value: TensorLike) -> None:
    """For a write to a part. The value may come from the target, as in `p.data[0] -= step`."""
    if not (isinstance(value, Tensor) and _is_being_trained(target)):
        return
    pending, seen = [_parent(value)], set[Node]()
    while pending:
        vertex = pending.pop()
        if isinstance(vertex, Tensor) and vertex is not target:
            _check_in_place(target, value)
            return
        if isinstance(vertex, Node) and vertex not in seen:
            seen.add(vertex)
            pending += vertex.parents


def define_in_place(
    name: str, function: Callable[..., Tensor], operator: str | None = None, meaning: str = ""
) -> None:
    function = explaining_keywords(function)

    def change(x: Tensor, *arguments: TensorLike, **keywords: TensorLike) -> Tensor:
        _check_in_place(x, *arguments, *keywords.values())
        result = function(x, *arguments, **keywords)
        if is_float(result.dtype) and not is_float(x.dtype):
            raise TypeError(f"{name} gives floats, which a {x.dtype} tensor cannot hold. Cast it.")
        return assign(result, x)

    def augmented(x: Tensor, y: TensorLike) -> Tensor:
        """`p -= step` changes a parameter. For other tensors `x += y` makes a new one."""
        being_trained = mode.grad_enabled and not x.stop_gradient
        return change(x, y) if _is_state(x) and not being_trained else function(x, y)

    in_place = writes("x")(change)
    in_place.__wrapped__ = function  # type: ignore[attr-defined]
    meaning = meaning or f"the result of `{function.__name__}`"
    in_place.__doc__ = f"Set the tensor to {meaning}, and return it."
    setattr(Tensor, name, in_place)
    if operator:
        setattr(Tensor, operator, augmented)


define_in_place("add_", add, "__iadd__")
define_in_place("subtract_", subtract, "__isub__")
define_in_place("multiply_", multiply, "__imul__")
define_in_place("divide_", divide, "__itruediv__")
define_in_place("scale_", scale)
define_in_place("lerp_", lerp)
define_in_place("fill_", lambda x, value: full_like(x, value), meaning="`value` at every element")
define_in_place("zero_", lambda x: full_like(x, 0), meaning="zeros")
