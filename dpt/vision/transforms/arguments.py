"""Checks the arguments of transforms."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Size: TypeAlias = int | Sequence[int]
Range: TypeAlias = float | Sequence[float]

FILTERS = ("nearest", "bilinear", "bicubic", "box", "lanczos", "hamming")
WARP_FILTERS = FILTERS[:3]
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
LAYOUTS = ("CHW", "HWC")


def one_of(name: str, choice: Any, choices: Sequence[Any]) -> Any:
    if choice not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {choice!r}.")
    return choice


def height_and_width(size: Size) -> tuple[int, int]:
    sides = np.ravel([size, size] if np.ndim(size) == 0 else size)
    if len(sides) != 2 or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"size must be a positive integer, or a height and a width, not {size!r}.")
    return int(sides[0]), int(sides[1])


def margins(padding: Size) -> list[int]:
    """Left, top, right and bottom."""
    sides = list(map(operator.index, np.ravel(padding)))
    if len(sides) not in (1, 2, 4) or min(sides) < 0:
        raise ValueError(f"padding must be 1, 2 or 4 integers of at least 0, not {padding!r}.")
    return sides * (4 // len(sides))


def probability(prob: float) -> float:
    if not 0 <= prob <= 1:
        raise ValueError(f"prob must be between 0 and 1, not {prob}.")
    return prob


def interval(
    name: str, ends: Range, least: float = -np.inf, most: float = np.inf
) -> tuple[float, float]:
    pair = np.ravel(ends).tolist()
    if len(pair) != 2 or not least <= pair[0] <= pair[1] <= most:
        raise ValueError(f"{name} must be a rising pair from {least} to {most}, not {ends!r}.")
    return pair[0], pair[1]


def around(
    name: str, spread: Range, centre: float = 0, least: float = -np.inf, most: float = np.inf
) -> tuple[float, float]:
    """A pair is the interval itself. A number says how far it reaches to each side of `centre`."""
    if np.ndim(spread):
        return interval(name, spread, least, most)
    reach = np.asarray(spread).item()
    if not 0 <= reach <= most:
        raise ValueError(f"{name} must be from 0 to {most}, not {spread}.")
    return max(centre - reach, least), centre + reach
