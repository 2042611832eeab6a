"""All of a model's parameters as one vector."""

import itertools
from collections.abc import Iterable
from typing import Any

from dpt.ops.assignment import _recorder_for
from dpt.ops.shapes import flatten, reshape_exactly
from dpt.ops.slicing import concat, narrow
from dpt.tensor.dispatch import as_tensor
from dpt.tensor.mode import mode, no_grad
from dpt.tensor.tensor import Tensor, TensorLike


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all the parameters, one after another. Gradients flow back to them.

    Args:
        parameters: Such as `model.parameters()`.

    Example:
        >>> nn.utils.parameters_to_vector(nn.Linear(3, 2).parameters()).shape
        [8]
    """
    return concat([flatten(x) for x in tensors_in(parameters)])


@no_grad()
def vector_to_parameters(vec: TensorLike, parameters: Iterable[Tensor]) -> None:
    """Give the parameters the elements of a vector, in the order of `parameters_to_vector`.

    Args:
        vec: With as many elements as they have together.
        parameters: Such as `model.parameters()`.
    """
    targets = tensors_in(parameters)
    starts = [0, *itertools.accumulate(x.size for x in targets)]
    with mode.using(recorder=_recorder_for(vec)):
        if (vector := as_tensor(vec)).shape != starts[-1:]:
            raise ValueError(
                f"These parameters need a vector of shape {starts[-1:]}, not {vector.shape}."
            )
        for x, start in zip(targets, starts, strict=False):
            x.set_value(reshape_exactly(narrow(vector, 0, start, x.size), x.dims))


def tensors_in(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    is_many = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    listed: list[Any] = list(parameters) if is_many else [parameters]
    for x in listed:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"Expected tensors, such as model.parameters(), but got a {type(x).__name__}."
            )
    return listed
