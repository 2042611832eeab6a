"""Looks at Python objects: where they come from, and what lies behind their members."""

import contextlib
import functools
import pickle
import random
import sys
import types
from typing import Any

from dpt.tensor.tensor import Tensor

MISSING = object()


def code_behind(member: object) -> object:
    """What runs when a method or property of a class is used. None for plain data."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.partialmethod):
        return member.func
    return member if callable(member) and hasattr(type(member), "__get__") else None


def wrapped_by(item: object) -> object:
    return getattr(item, "__dict__", {}).get("__wrapped__")


def is_part(member: object) -> bool:
    """Whether it is a sublayer, a parameter or a buffer."""
    if isinstance(member, Tensor):
        return member.persistable
    return any(package_of(cls) == "dpt" for cls in type(member).__mro__)


def package_of(item: object) -> str:
    if isinstance(item, types.FunctionType):  # __module__ may have been copied by functools.wraps
        module = item.__globals__.get("__name__")
    elif isinstance(item, types.ModuleType):
        module = item.__name__
    else:
        module = getattr(item, "__module__", None)
    return (module or "").partition(".")[0]


def attribute_of(owner: object, name: str) -> Any:
    with contextlib.suppress(KeyError):  # `__getattr__ = dict.__getitem__` is a common idiom
        return getattr(owner, name, MISSING)
    return MISSING


def element_of(sequence: Any, index: int) -> Any:
    return sequence[index] if -len(sequence) <= index < len(sequence) else MISSING


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def assign(owner: object, name: str, content: object) -> None:
    if getattr(owner, name, MISSING) is not content:  # so that a class's attribute is not shadowed
        setattr(owner, name, content)


def generator_of(item: object) -> object:
    """The source of Python's or NumPy's random numbers that it is or stands for, if any."""
    if isinstance(item, random.Random):
        return None if isinstance(item, random.SystemRandom) else item
    if item is random:
        return random.seed.__self__  # type: ignore[attr-defined]
    if module := sys.modules.get("numpy.random"):  # NumPy imports it only on demand
        if item is module:
            return module.mtrand._rand
        if isinstance(item, module.Generator | module.RandomState):
            return item
    return None


def generator_state(generator: object) -> bytes:
    return pickle.dumps(generator)
