"""Reads a config.json into a dataclass, whose annotations say what each option may be."""

import reprlib
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from dpt.inference import ModelError

LARGEST_SIZE = 2**24
MOST_LAYERS = 1024

Settings = Mapping[str, Any]
"""The contents of a config.json."""
T = TypeVar("T")


class Rule(NamedTuple):
    """What an option may be, as a test and in words."""

    allows: Callable[[Any], bool]
    meaning: str


def whole(low: int, high: int) -> Rule:
    return Rule(lambda x: type(x) is int and low <= x <= high, f"an integer from {low} to {high}")


def number(allows: Callable[[float], bool], meaning: str) -> Rule:
    return Rule(lambda x: type(x) in (int, float) and allows(x), meaning)


def one_of(*choices: Any) -> Rule:
    return Rule(lambda x: x in choices, " or ".join(map(repr, choices)))


def optional(rule: Rule) -> Rule:
    return Rule(lambda x: x is None or rule.allows(x), f"{rule.meaning}, or null")


def list_of(rule: Rule, longest: int) -> Rule:
    def allows(x: Any) -> bool:
        return isinstance(x, list | tuple) and 0 < len(x) <= longest and all(map(rule.allows, x))

    return Rule(allows, f"a list of 1 to {longest} items, each {rule.meaning}")


SIZE = whole(1, LARGEST_SIZE)
CHANCE = number(lambda x: 0 <= x <= 1, "a number from 0 to 1")
POSITIVE = number(lambda x: 0 < x < 1e38, "a positive number")

Size = Annotated[int, SIZE]
OptionalSize = Annotated[int | None, optional(SIZE)]
Depth = Annotated[int, whole(1, MOST_LAYERS)]
Token = Annotated[int | None, optional(whole(-1, LARGEST_SIZE))]
Chance = Annotated[float, CHANCE]
OptionalChance = Annotated[float | None, optional(CHANCE)]
Positive = Annotated[float, POSITIVE]
Flag = Annotated[bool, one_of(True, False)]
Off = Annotated[Any, Rule(lambda x: not x, "off")]
"""An option that changes the result when it is on, and is not implemented."""
On = Annotated[bool, one_of(True)]
"""One that changes the result when it is off."""


def checked(name: str, value: T, rule: Rule) -> T:
    if not rule.allows(value):
        raise ModelError(
            f"The config's {name} is {reprlib.repr(value)}, but dpt needs it to be {rule.meaning}."
        )
    return value


def parse(kind: type[T], settings: Settings, names: Mapping[str, str] | None = None) -> T:
    """`names` has the file's name for each option that it spells differently."""
    options = {}
    for field, annotation in typing.get_type_hints(kind, include_extras=True).items():
        if (name := (names or {}).get(field, field)) in settings:
            options[field] = checked(name, settings[name], annotation.__metadata__[0])
    return kind(**options)


def require_multiple(name: str, size: int, divisor_name: str, divisor: int) -> None:
    if size % divisor:
        raise ModelError(
            f"The config's {name}, {size}, is no multiple of its {divisor_name}, {divisor}."
        )
