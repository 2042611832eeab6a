"""Explains a keyword such as `dim=`. Nothing is looked at until the call has failed."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from dpt.spellings.table import KEYWORDS, sentence

F = TypeVar("F", bound=Callable[..., Any])


def _parameter_of(remedy: str) -> str | None:
    named = re.match(r"`(\w+)=", remedy)
    return named and named[1]


_REMEDIES = {
    keyword: (remedies,) if isinstance(remedies, str) else remedies
    for keywords, remedies in KEYWORDS.items()
    for keyword in keywords.split()
}
_RENAMED = {_parameter_of(remedy) for remedies in _REMEDIES.values() for remedy in remedies}
_RENAMED.add("dtype")  # what makes a tensor is also given `device=` and `requires_grad=`


def explaining_keywords(function: F) -> F:
    """A wrapper if it is a constructor, or has a parameter that others spell differently."""
    inner = inspect.unwrap(function, stop=_is_explaining)
    code = inner.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if _is_explaining(inner) or (code.co_name != "__init__" and _RENAMED.isdisjoint(parameters)):
        return function

    @functools.wraps(function)
    def explaining(*given: Any, **named: Any) -> Any:
        try:
            return function(*given, **named)
        except TypeError:
            if explanation := _explanation(function, given, named):
                raise TypeError(explanation) from None
            raise

    return cast(F, explaining)


def _is_explaining(function: Any) -> bool:
    return function.__code__.co_filename == __file__


def _explanation(function: Any, given: tuple[Any, ...], named: Mapping[str, Any]) -> str:
    name, signature = function.__name__, inspect.signature(function)
    if name == "__init__" and given:
        ours = next(cls for cls in type(given[0]).__mro__ if cls.__module__.startswith("dpt."))
        name, signature = ours.__name__, getattr(ours, "__signature__", signature)
    parameters = signature.parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return ""
    return " ".join(
        f"{name}() has no keyword argument {keyword!r}. {sentence(remedy)}"
        for keyword in named
        if keyword not in parameters and (remedy := _remedy(keyword, parameters))
    )


def _remedy(keyword: str, parameters: Collection[str]) -> str | None:
    fitting = (x for x in _REMEDIES.get(keyword, ()) if _parameter_of(x) in (None, *parameters))
    return next(fitting, None)
