"""The body works on copies of its arguments. What it changes in a record's copy is a write."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpt.runtime.nesting import is_sequence, sequence_like
from dpt.runtime.records import is_sealed, parts_of, path_to, rebuilt, update
from dpt.runtime.tracing.arguments import (
    Arguments,
    is_container,
    is_fed,
    is_fed_part,
    is_metadata,
    is_text,
)
from dpt.runtime.tracing.watched import Watch
from dpt.tensor.ragged import is_ragged
from dpt.tensor.tensor import Strength, Tensor


@dataclass(frozen=True)
class Write:
    """What the body did to one of `Arguments.containers`."""

    container: int
    parts: dict[Any, Any]
    removed: list[Any]

    def apply(self, arguments: Arguments, parts: dict[Any, Any]) -> None:
        """Do the same to the caller's container, with this call's values of the parts."""
        container = arguments.containers[self.container]
        before = _parts(container)
        parts = {key: _like(before.get(key), part) for key, part in parts.items()}
        if isinstance(container, list):
            container[:] = [x for i, x in (before | parts).items() if i not in self.removed]
        else:
            update(container, parts, self.removed)


class _Copy(NamedTuple):
    position: int
    batch: Any
    container: Any
    given: dict[Any, Any]
    original: dict[Any, Any]
    """The parts of the caller's container, when the copy was made."""


class Copies:
    """Copies of a call's arguments, with `stand_in(array, path, batch)` for each that is fed.

    They are made in the order in which `Arguments` sorted them. `batch` is the record that the
    array is in, if any.
    """

    def __init__(
        self, arguments: Arguments, stand_in: Callable[[Any, str, Any], Any], watches: bool = False
    ) -> None:
        self._arguments, self._stand_in, self._watches = arguments, stand_in, watches
        self._copies: list[_Copy] = []
        self._containers = self._metadata = 0
        self._converted: dict[int, Any] = {}
        """The records in which a float or an array has become a tensor."""

    def of(self, item: Any, path: str) -> Any:
        if type(item) is list and is_text(item):
            return self._of_metadata(item)
        if is_sequence(item) and not is_ragged(item):
            return sequence_like(item, [self.of(x, f"{path}[{i}]") for i, x in enumerate(item)])
        if type(item) in (dict, OrderedDict):
            return type(item)((key, self.of(x, f"{path}[{key!r}]")) for key, x in item.items())
        if any(item is batch for batch in self._arguments.batches):
            return self._of_part(item, path, item)
        return self._stand_in(item, path, None) if is_fed(item) else item

    def _of_part(self, item: Any, path: str, batch: Any) -> Any:
        if not is_container(item):
            given = self._stand_in(item, path, batch) if is_fed_part(item) else item
            if given is not item and not isinstance(item, Tensor):
                self._converted[id(batch)] = batch
            return given
        position, self._containers = self._containers, self._containers + 1
        if is_metadata(item, batch):
            copy = self._of_metadata(item)
        else:
            parts = {k: self._of_part(x, path_to(k, path), batch) for k, x in _parts(item).items()}
            is_list = is_sequence(item)
            copy = sequence_like(item, [*parts.values()]) if is_list else rebuilt(item, parts)
        if not isinstance(copy, tuple):
            self._copies.append(_Copy(position, batch, copy, _parts(copy), _parts(item)))
        return copy

    def _of_metadata(self, sequence: Any) -> Any:
        arguments, position = self._arguments, self._metadata
        self._metadata += 1
        if not self._watches or position in arguments.usage.read_metadata:
            return type(sequence)(sequence)
        arguments.watches = [*arguments.watches, (position, watch := Watch())]
        return watch.over(sequence)

    def call(self, body: Callable[..., Any], inputs: Iterable[Any], named: dict[str, Any]) -> Any:
        try:
            return body(*inputs, **named)
        except (TypeError, AttributeError):  # as from a tensor in a float's or an array's place
            self._arguments.suspects = list(self._converted.values())
            raise

    def writes(self, overwritten: Iterable[Any]) -> list[Write]:
        """What the body did to the records. `overwritten` are those with an array written in place.

        One that the body keeps Python values in is state, and later calls take it as it is. But a
        trace cannot rebind the tensors of such an object, so a record with those stays a batch.
        """
        writes, state, with_tensors = [], list(overwritten), set()
        for position, batch, container, given, original in self._copies:
            now, before = _parts(container), _parts(self._arguments.containers[position])
            if _differ(original, before) and not is_sealed(self._arguments.containers[position]):
                state.append(batch)
                warnings.warn(
                    f"The step changed the {type(batch).__name__} that it was passed by another "
                    "name, and its argument kept the old values. Use one name for it.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            parts = {key: x for key, x in now.items() if key not in given or given[key] is not x}
            if (removed := [key for key in given if key not in now]) or parts:
                writes.append(Write(position, parts, removed))
            for key, part in parts.items():
                if isinstance(part, Tensor) and not _was_python(before.get(key), part):
                    with_tensors.add(id(batch))
                else:
                    state.append(batch)
        for batch in state:
            if id(batch) not in with_tensors:
                self._arguments.usage.take_as_object(batch)
        return writes


def write_array(array: np.ndarray, tensor: Tensor) -> None:
    array[...] = tensor.numpy()


def _parts(container: Any) -> dict[Any, Any]:
    if isinstance(container, list):
        return dict(enumerate(list.__iter__(container)))  # which a watch does not notice
    return dict(enumerate(container)) if isinstance(container, tuple) else parts_of(container)


def _differ(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return first.keys() != second.keys() or any(second[key] is not x for key, x in first.items())


def _was_python(before: Any, tensor: Tensor) -> bool:
    """Whether it is a tensor only because the body was given one for a float or a NumPy array."""
    if isinstance(before, float | np.floating):
        return tensor._strength is Strength.NUMBER and not tensor.ndim
    return isinstance(before, np.ndarray) and tensor._strength <= Strength.ARRAY


def _like(before: Any, part: Any) -> Any:
    if not (isinstance(part, Tensor) and _was_python(before, part)):
        return part
    return part.numpy() if isinstance(before, np.ndarray) else type(before)(part.item())
