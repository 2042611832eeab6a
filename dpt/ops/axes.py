"""Reads the axis and shape arguments that users pass."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from dpt.ir.dims import Shape, Symbol
from dpt.ir.varying import as_index

F = TypeVar("F", bound=Callable[..., Any])
Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = Any
"""A sequence of sizes, or one size."""


def one_axis(axis: int, ndim: int) -> int:
    if not -ndim <= (axis := int(_integer(axis, "An axis"))) < ndim:
        raise ValueError(f"Axis {axis} is out of range for a tensor with {ndim} dimensions.")
    return axis % ndim


def refuse_flag(axis: Axes, name: str) -> None:
    """For an axis in the place where PyTorch has the flag `name`."""
    if isinstance(axis, bool):
        raise TypeError(
            f"An axis must be an integer, not {axis}. The arguments' order is not PyTorch's, so "
            f"give `{name}` by name."
        )


def some_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Sorted and non-negative. None, or an empty list, is all of them."""
    if not ndim:  # as in Paddle, one number may be taken along axis 0 or -1
        return some_axes(axes, 1)[:0]
    named = [one_axis(axis, ndim) for axis in listed(axes)] if axes is not None else []
    if len(set(named)) < len(named):
        raise ValueError(f"Axes {axes} name an axis twice.")
    return tuple(sorted(named) or range(ndim))


def as_dims(shape: ShapeLike) -> Shape:
    return tuple(d if isinstance(d, Symbol) else _integer(d, "A size") for d in listed(shape))


def as_shape(shape: ShapeLike) -> Shape:
    dims = as_dims(shape)
    if any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ValueError(
            f"Shape {list(dims)} has a negative size. In a static program, take an unknown size "
            "from dpt.shape(x), not from x.shape."
        )
    return dims


def listed(items: Any) -> list[Any]:
    is_many = isinstance(items, Iterable) and getattr(items, "ndim", None) != 0
    return list(items) if is_many else [items]


def takes_list(name: str, example: str = "[4, 3]", then_numbers: int = 0) -> Callable[[F], F]:
    """Explain a call that spreads the list `name` over several arguments, as PyTorch allows.

    `then_numbers` counts the parameters right after it that do take a number.
    """

    def guard(function: F) -> F:
        first = list(inspect.signature(function).parameters).index(name)
        last = first + then_numbers + 1

        @functools.wraps(function)
        def guarded(*given: Any, **named: Any) -> Any:
            if len(given) > last and all(
                isinstance(given[place], numbers.Real | Symbol) for place in (first, last)
            ):
                raise TypeError(
                    f"{function.__name__} takes its {name} as one list, not as separate numbers. "
                    f"Write {name}={example}."
                )
            return function(*given, **named)

        return cast(F, guarded)

    return guard


def _integer(item: Any, what: str) -> int:
    try:
        return as_index(item)
    except TypeError:
        raise TypeError(
            f"{what} must be an integer that is known before the program runs, not a "
            f"{type(item).__name__}. Pass a Python int."
        ) from None
