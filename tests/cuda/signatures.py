"""Prints the stand-in's public names as JSON; or, given those, how the real CuPy differs."""

import ast
import functools
import importlib
import inspect
import json
import re
import sys

MODULES = """cupy cupy.cuda cupy.cuda.compiler cupy.cuda.driver cupy.cuda.memory cupy.cuda.nccl
cupy.cuda.runtime cupy.lib.stride_tricks cupy.linalg cupyx.scipy.special cuda.pathfinder"""


def parameters(function):
    """[name, is keyword-only, is optional] for each; None if that cannot be known."""
    try:
        found = inspect.signature(function).parameters.values()
        listed = [(p.name, p.kind, p.default is not p.empty) for p in found]
    except (TypeError, ValueError):
        listed = _documented(function)
    variable = inspect.Parameter.VAR_POSITIONAL
    if listed is None or any(kind == variable for _, kind, _ in listed):
        return None
    return [
        [name, kind >= inspect.Parameter.KEYWORD_ONLY, is_optional]
        for name, kind, is_optional in listed
        if name != "self" and not name.startswith("_")
    ]


def _documented(function):
    """Cython puts the signature, with C types, on a docstring's first line."""
    if hasattr(function, "nin"):  # a ufunc, whose operands have no names
        return None
    match = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    if not match:
        return None
    plain = re.sub(r"(^|, )(?:\w+ )+(?=\w)", r"\1", match[1])
    arguments = ast.parse(f"def f({plain}): pass").body[0].args
    if arguments.vararg:
        return None
    kinds, required = inspect.Parameter, len(arguments.args) - len(arguments.defaults)
    return [
        *(
            (a.arg, kinds.POSITIONAL_OR_KEYWORD, n >= required)
            for n, a in enumerate(arguments.args)
        ),
        *((a.arg, kinds.KEYWORD_ONLY, True) for a in arguments.kwonlyargs),
    ]


def describe():
    described = {}
    for module in map(importlib.import_module, MODULES.split()):
        for name, value in vars(module).items():
            home = getattr(value, "__module__", module.__name__)
            is_offered = module.__name__ in ("cupy", "cupy.cuda", "cupy.cuda.nccl")
            is_own = is_offered or home == module.__name__
            if name[0] == "_" or name in ("FUNCTIONS", "UFUNCS") or inspect.ismodule(value):
                continue
            if is_own:
                described[f"{module.__name__}:{name}"] = _facts(value)
            if is_own and inspect.isclass(value) and home.startswith("cupy"):
                for member in filter(lambda member: member[0] != "_", vars(value)):
                    facts = _facts(getattr(value, member))
                    is_also_function = facts and facts[0][0] == "a" and name == "ndarray"
                    path = f"{module.__name__}:{name}.{member}"
                    described[path] = facts[1:] if is_also_function else facts
    return described


def _facts(value):
    return value if isinstance(value, int) else parameters(value) if callable(value) else None


def differences(described):
    for path, ours in described.items():
        module, name = path.split(":")
        try:
            real = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except AttributeError:
            yield f"{path} does not exist"
            continue
        theirs = _facts(real)
        if ours is not None and theirs is not None and not _fits(ours, theirs):
            yield f"{path} is {theirs}, not {ours}"


def _fits(ours, theirs):
    """Whether every call that the stand-in accepts means the same to CuPy."""
    if isinstance(ours, int):
        return ours == theirs
    positional = [p for p in ours if not p[1]]
    has_any_keyword = any(name == "kwargs" for name, *_ in theirs)
    return (
        positional == theirs[: len(positional)]
        and (has_any_keyword or {p[0] for p in ours} <= {p[0] for p in theirs})
        and all(p in ours for p in theirs if not p[2] and p[0] != "kwargs")
    )


if __name__ == "__main__":
    given = sys.stdin.read()
    print(json.dumps(list(differences(json.loads(given))) if given else describe()))
