"""Clips the whole batch's gradients where they lie. A sparse gradient stays sparse."""

import functools
import math
from collections.abc import Callable, Iterable

from dpt.ir.op import DType
from dpt.nn.utils.vectors import tensors_in
from dpt.ops.arithmetic import add, clip, maximum, minimum
from dpt.ops.casting import as_double, convert
from dpt.ops.checks import DataError, forbid, require_option
from dpt.ops.creation import zeros
from dpt.ops.functions import sqrt
from dpt.ops.logic import isfinite
from dpt.ops.reductions import MAX
from dpt.ops.row_gradients import mapped, settled, split
from dpt.ops.shapes import reshape_exactly
from dpt.tensor.dispatch import apply
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.tensor import Tensor


class NonFiniteNormError(DataError, RuntimeError):
    """The gradients' norm is infinite or NaN. They were left as they were."""


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the parameters' gradients by one factor, so that their joint norm is limited.

    Call it between `backward` and the optimizer's `step`, and after a `GradScaler`'s `unscale_`.

    Args:
        parameters: Such as `model.parameters()`. Those with no gradient are passed over.
        max_norm: The limit.
        norm_type: Which norm; positive, or inf.
        error_if_nonfinite: Whether a norm that is infinite or NaN is an error.

    Returns:
        The norm before clipping, of shape `[]`.

    Example:
        >>> w = dpt.to_tensor([3.0, 4.0], stop_gradient=False)
        >>> (w * w / 2).sum().backward()
        >>> nn.utils.clip_grad_norm_([w], 1.0).item(), round(w.grad.norm().item(), 5)
        (5.0, 1.0)
    """
    require_option(max_norm >= 0, max_norm, "max_norm must be at least 0, not {}.")
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}.")
    if not (gradients := _gradients(parameters)):
        return zeros([])
    parts = [split(x)[1] for x in gradients.values()]
    norm = _joint_norm(parts, float(norm_type))
    dtype = max((x.dtype for x in parts), key=lambda dtype: dtype.itemsize)
    if error_if_nonfinite:
        message = "The gradients' norm is {}, so they cannot be clipped."
        forbid(~isfinite(norm), norm, message, dtype, error=NonFiniteNormError)
    factor = minimum(max_norm / (norm + 1e-6), 1)
    _replace(gradients, lambda rows: rows * convert(factor, rows.dtype))
    return convert(norm, dtype)


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit the size of each element of the parameters' gradients.

    Args:
        parameters: Such as `model.parameters()`. Those with no gradient are passed over.
        clip_value: Elements are kept between its negative and itself.
    """
    require_option(clip_value >= 0, clip_value, "clip_value must be at least 0, not {}.")
    _replace(_gradients(parameters), lambda rows: clip(rows, -clip_value, clip_value))


def _gradients(parameters: Tensor | Iterable[Tensor]) -> dict[Tensor, Tensor]:
    if mode.recorder and not mode.recorder.is_step:
        raise RuntimeError(
            "In a static program, clip with the optimizer's grad_clip, such as "
            "nn.ClipGradByGlobalNorm(1.0)."
        )
    # Not `grad`, which would fill a cleared gradient with zeros, and so make a sparse one dense.
    found = {x: x._get("_grad") for x in tensors_in(parameters)}
    return {x: settled(gradient) for x, gradient in found.items() if gradient is not None}


def _replace(gradients: dict[Tensor, Tensor], change: Callable[[Tensor], Tensor]) -> None:
    def changed(dtype: DType, rows: Tensor) -> Tensor:
        return convert(change(rows), dtype)

    for x, gradient in gradients.items():
        x._set("_grad", mapped(functools.partial(changed, x._get("_grad").dtype), gradient))


def _joint_norm(parts: list[Tensor], p: float) -> Tensor:
    """In float64."""
    if p == 2:
        return sqrt(functools.reduce(add, [(as_double(x) ** 2).sum() for x in parts]))
    tops = [apply(MAX, x.abs(), axes=tuple(range(x.ndim))) for x in parts]
    largest = functools.reduce(maximum, [as_double(reshape_exactly(x, ())) for x in tops])
    if p == math.inf:
        return maximum(largest, 0)  # that of no rows is -inf
    unit = clip(largest, 1e-300, 1e300)  # in which no power overflows
    return (
        functools.reduce(add, [((as_double(x).abs() / unit) ** p).sum() for x in parts]) ** (1 / p)
        * unit
    )
