"""One `weight_attr` or `bias_attr` that a layer hands on to several parts."""

import dataclasses
from typing import Any

from dpt.nn.parameters import ParamAttr


def one_each(attr: Any, count: int) -> list[Any]:
    """A list is taken as it is."""
    if not isinstance(attr, list | tuple):
        return [renamed(attr, str(number)) for number in range(count)]
    if len(attr) != count:
        raise ValueError(f"Give one attr, or a list of {count}; this list has {len(attr)}.")
    return list(attr)


def renamed(attr: Any, suffix: str) -> Any:
    """In a static program, parts that were given one name would share one parameter."""
    if isinstance(attr, list | tuple):
        return [renamed(part, suffix) for part in attr]
    if isinstance(attr, ParamAttr) and attr.name:
        return dataclasses.replace(attr, name=f"{attr.name}_{suffix}")
    return f"{attr}_{suffix}" if isinstance(attr, str) else attr
