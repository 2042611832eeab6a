"""A custom op's signature, such as "(x, bias=None, slope: float = 0.1) -> y"."""

import ast
import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Arity(NamedTuple):
    is_list: bool
    is_optional: bool

    def allows(self, count: object) -> bool:
        most = math.inf if self.is_list else 1
        return isinstance(count, int) and (not self.is_optional) <= count <= most


_TENSORS = {
    "Tensor": Arity(is_list=False, is_optional=False),
    "Tensor | None": Arity(is_list=False, is_optional=True),
    "list[Tensor]": Arity(is_list=True, is_optional=False),
    "list[Tensor] | None": Arity(is_list=True, is_optional=True),
}
_SCALARS: dict[str, tuple[Any, Any]] = {
    "bool": (bool, bool | np.bool_),
    "int": (int, numbers.Integral),
    "float": (float, numbers.Real),
    "str": (str, str),
}
_LISTS = {"list[int]": "int", "list[float]": "float"}


class Signature:
    def __init__(self, op_name: str, text: str) -> None:
        self.op_name = op_name
        self.tensors: dict[str, Arity] = {}
        self.attributes: dict[str, str] = {}
        """Each one's type, as written."""
        try:
            self.python, self.outputs = self._parse(text)
        except (SyntaxError, TypeError, ValueError) as error:
            cause = error.msg if isinstance(error, SyntaxError) else str(error).rstrip(".")
            raise ValueError(
                f"{op_name}: cannot read the signature {text!r}: {cause}. An example is "
                "'(x, bias: Tensor | None = None, slope: float = 0.1) -> (y, z)'."
            ) from None

    def _parse(self, text: str) -> tuple[inspect.Signature, list[str]]:
        function, *rest = ast.parse(f"def op{text.strip()}: pass").body
        if rest or not isinstance(function, ast.FunctionDef) or function.name != "op":
            raise ValueError("it must start with its arguments in brackets")
        given, returns = function.args, function.returns
        if given.vararg or given.kwarg or given.posonlyargs or given.kwonlyargs:
            raise ValueError("* and / are not supported")
        results = returns.elts if isinstance(returns, ast.Tuple) else [returns]
        outputs = [result.id for result in results if isinstance(result, ast.Name)]
        if not outputs or len(outputs) != len(results):
            raise ValueError("the names of the outputs must follow ->")
        names = [*(argument.arg for argument in given.args), *outputs]
        if len(set(names)) < len(names):
            raise ValueError("a name is used twice")
        defaults = [inspect.Parameter.empty] * (len(given.args) - len(given.defaults))
        defaults += map(ast.literal_eval, given.defaults)
        return inspect.Signature(list(map(self._parameter, given.args, defaults))), outputs

    def _parameter(self, argument: ast.arg, default: Any) -> inspect.Parameter:
        name, has_default = argument.arg, default is not inspect.Parameter.empty
        kind = ast.unparse(argument.annotation) if argument.annotation else "Tensor"
        if kind in _TENSORS:
            if has_default and default is not None:
                raise ValueError(f"{name} needs an attribute's type, or the default None")
            arity = _TENSORS[kind]
            self.tensors[name] = arity._replace(is_optional=arity.is_optional or has_default)
        elif kind in _SCALARS or kind in _LISTS:
            self.attributes[name] = kind
            if has_default:
                self.attribute(name, default)
        else:
            raise ValueError(f"{kind} is not one of {', '.join([*_TENSORS, *_SCALARS, *_LISTS])}")
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[list[Any]], tuple[tuple[str, Any], ...]]:
        """What was given for each tensor argument, as a list, and the attributes."""
        try:
            bound = self.python.bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            return (
                [self._listed(name, given[name]) for name in self.tensors],
                tuple((name, self.attribute(name, given[name])) for name in self.attributes),
            )
        except TypeError as error:
            raise TypeError(f"{self.op_name}: {error}") from None

    def _listed(self, name: str, given: Any) -> list[Any]:
        arity = self.tensors[name]
        if arity.is_list and not isinstance(given, list | tuple | None):
            raise TypeError(f"{name} must be a list of tensors, not {type(given).__name__}.")
        items = [] if given is None else list(given) if arity.is_list else [given]
        if not arity.allows(len(items)) or any(item is None for item in items):
            raise TypeError(f"{name} needs {'tensors' if arity.is_list else 'a tensor'}.")
        return items

    def attribute(self, name: str, given: Any) -> Any:
        """In the plain form that programs hold and saved models can state."""
        kind = self.attributes[name]
        plain, accepted = _SCALARS[_LISTS.get(kind, kind)]
        is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim)
        items = list(given) if is_list else [given]
        if bool(is_list) != (kind in _LISTS) or not all(isinstance(x, accepted) for x in items):
            raise TypeError(f"the attribute {name} must be {kind}, not {given!r}.")
        if plain is int and not all(-(2**63) <= item < 2**63 for item in items):
            raise TypeError(f"the attribute {name} must fit in 64 bits, unlike {given!r}.")
        return tuple(map(plain, items)) if is_list else plain(given)
