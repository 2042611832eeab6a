"""Gives named tensors, such as a layer's or a program's, the values of a state dict."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from dpt.ir.op import DType
from dpt.tensor.mode import can_read, mode
from dpt.tensor.storage import Storage
from dpt.tensor.tensor import Tensor, TensorLike


@dataclass
class Stored:
    """The elements of a tensor that is still in a file. Each `read` fetches them again."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], np.ndarray]


def is_stored(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(value._data, Stored)


def _is_lazy(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(value._data, Storage) and bool(value._data.lazy)


def set_tensor(tensor: Tensor, value: Tensor) -> None:
    """`set_value`, after which a value from a file takes no more memory than the old one did."""
    with mode.using(is_lazy=True):  # one that is lazy stays so, even if it is cast
        tensor.set_value(value)
    if is_stored(value):
        tensor._storage().move_to_buffer()


def set_tensors(
    own: Mapping[str, Tensor], state: Mapping[str, TensorLike], owner: str
) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys. A shared tensor needs only one of its keys."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"set_state_dict takes a dict, such as dpt.load(path), not {type(state).__name__}."
        )
    if own and state and own.keys().isdisjoint(state):
        raise ValueError(
            f"This {owner} has keys such as {next(iter(own))!r}, and the state, whose keys begin "
            f"{list(state)[:3]}, has none of them. In a Checkpointer's file, a model's state is "
            "dpt.load(path)['parts'][name]."
        )
    values: dict[Tensor, tuple[str, Tensor]] = {}
    for key in (key for key in own if key in state):
        try:
            value = state[key]
            if not ((is_stored(value) or _is_lazy(value)) and value.shape == own[key].shape):
                value = own[key]._detached_like(value)
        except ValueError as error:
            raise ValueError(
                f"State {key!r} does not fit this {owner}. {error} To keep the {owner}'s own "
                "value, as for a new head, leave that key out."
            ) from None
        first, expected = values.setdefault(own[key], (key, value))
        is_compared = value is not expected and can_read()
        if is_compared and not np.array_equal(value, expected, equal_nan=True):
            raise ValueError(
                f"{first!r} and {key!r} are one tensor in this {owner}, but the state has "
                "different values for them. Remove the one that should not count."
            )
    for tensor, (_, value) in values.items():
        set_tensor(tensor, value)
    if missing := [key for key, tensor in own.items() if tensor not in values]:
        warnings.warn(f"The state has no value for {missing}.", stacklevel=3)
    return missing, [key for key in state if key not in own]
