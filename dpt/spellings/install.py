"""Gives the explanations to all that is public, so that a new function or layer needs nothing."""

import functools
import inspect
import pkgutil
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from dpt.spellings.attributes import (
    CalledModule,
    explain_in_class,
    explain_in_module,
    remedies_for,
)
from dpt.spellings.keywords import explaining_keywords
from dpt.spellings.table import ATTRIBUTES


def explain_spellings(package: ModuleType) -> None:
    """In the package, and in the modules and classes that its `__all__` leads to."""
    modules = list(dict.fromkeys(_public_modules(package)))
    exports = [(module, name) for module in modules for name in module.__all__]
    classes = [x for module, name in exports if isinstance(x := vars(module).get(name), type)]
    bases = [base for cls in classes for base in cls.__mro__ if base.__module__.startswith("dpt.")]
    methods = [
        (cls, name)
        for cls in dict.fromkeys(bases)
        for name in vars(cls)
        # Each op makes a Tensor, and users never do.
        if not name.startswith("_") or (name == "__init__" and cls.__name__ != "Tensor")
    ]
    wrap = functools.cache(explaining_keywords)  # aliases stay one function
    for owner, name in [*exports, *methods]:
        if isinstance(function := vars(owner).get(name), FunctionType):
            _replace(owner, name, function, wrap(function))
    for module in modules:
        explain_names_in(module)
    for path in ATTRIBUTES:
        if not path.islower():  # a class
            explain_in_class(pkgutil.resolve_name(path), remedies_for(path))


def explain_names_in(module: ModuleType) -> None:
    """Only what the module lacks, and not its functions' keywords."""
    explain_in_module(module)
    for member in filter(inspect.ismodule, [module, *vars(module).values()]):
        parent, _, name = member.__name__.rpartition(".")
        if name in remedies_for(parent):
            member.__class__ = CalledModule


def _public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(member := vars(module).get(name)):
            yield from _public_modules(member)


def _replace(owner: Any, name: str, function: FunctionType, wrapper: FunctionType) -> None:
    if wrapper is function:
        return
    if inspect.ismodule(owner) and wrapper.__module__ == function.__module__:
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name  # where pickle finds it
    setattr(owner, name, wrapper)
