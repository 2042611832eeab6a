"""Finds the axes of a function's arrays on which the sizes vary from call to call."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpt.ir.dims import Shape
from dpt.runtime.tracing.arguments import Arguments, without_shapes
from dpt.tensor.ragged import Ragged

LEAST_VARYING = 2
"""Broadcasting and empty batches make sizes of 0 and 1 cases of their own."""


class InputSizes(NamedTuple):
    """A call's signature, in two parts."""

    shapes: list[tuple[int, ...]]
    """For each feed. A ragged one's is left in `others`."""
    others: Hashable

    @classmethod
    def of(cls, arguments: Arguments) -> "InputSizes":
        shapes = [() if isinstance(feed, Ragged) else feed.shape for feed in arguments.feeds]
        return cls(shapes, without_shapes(arguments.signature))

    @property
    def flat(self) -> list[int]:
        """An axis is known by its position here."""
        return [size for shape in self.shapes for size in shape]


@dataclass(frozen=True)
class Axes:
    """Those on which a call's sizes are to vary, in groups that have always had one size."""

    sizes: InputSizes
    groups: list[list[int]]

    @classmethod
    def of(
        cls, sizes: InputSizes, seen: Sequence[InputSizes], fixed: Collection[int]
    ) -> "Axes | None":
        """None if no size has differed between this call and those `seen`, but on `fixed` axes."""
        histories = zip(sizes.flat, *(x.flat for x in seen), strict=True)
        is_first = [axis == 0 for shape in sizes.shapes for axis in range(len(shape))]
        groups: dict[tuple[int, ...], list[int]] = {}
        for axis, history in enumerate(histories):
            # The number of rows is sure to vary too, at an epoch's end.
            varies = is_first[axis] or len(set(history)) > 1
            if varies and history[0] >= LEAST_VARYING and axis not in fixed:
                groups.setdefault(history, []).append(axis)
        has_varied = any(len(set(history)) > 1 for history in groups)
        return cls(sizes, list(groups.values())) if has_varied else None

    @property
    def varying(self) -> set[int]:
        return {axis for group in self.groups for axis in group}

    def sizes_in(self, other: InputSizes) -> list[int] | None:
        """One for each group. None if the call differs from this one in more than those."""
        flat = other.flat
        found = [flat[group[0]] for group in self.groups]
        return found if min(found) >= LEAST_VARYING and self._flat(found) == flat else None

    def shapes(self, sizes: Sequence[Any]) -> list[Shape]:
        """Those of the feeds, given a size for each group."""
        flat = iter(self._flat(sizes))
        return [tuple(next(flat) for _ in shape) for shape in self.sizes.shapes]

    def _flat(self, sizes: Sequence[Any]) -> list[Any]:
        flat = self.sizes.flat
        for group, size in zip(self.groups, sizes, strict=True):
            for axis in group:
                flat[axis] = size
        return flat
