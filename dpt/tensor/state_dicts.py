"""Gives named tensors, such as a layer's or a program's, the values of a state dict."""

import warnings
from collections.abc import Mapping

import numpy as np

from dpt.tensor.mode import can_read
from dpt.tensor.tensor import Tensor, TensorLike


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
            value = own[key]._detached_like(state[key])
        except ValueError as error:
            raise ValueError(
                f"State {key!r} does not fit this {owner}. {error} To keep the {owner}'s own "
                "value, as for a new head, leave that key out."
            ) from None
        first, expected = values.setdefault(own[key], (key, value))
        if first != key and can_read() and not np.array_equal(value, expected, equal_nan=True):
            raise ValueError(
                f"{first!r} and {key!r} are one tensor in this {owner}, but the state has "
                "different values for them. Remove the one that should not count."
            )
    for tensor, (_, value) in values.items():
        tensor.set_value(value)
    if missing := [key for key, tensor in own.items() if tensor not in values]:
        warnings.warn(f"The state has no value for {missing}.", stacklevel=3)
    return missing, [key for key in state if key not in own]
