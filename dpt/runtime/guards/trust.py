"""What is known of code that is not observed. Whatever is not listed here is not trusted."""

import builtins
import collections
import contextvars
import datetime
import decimal
import enum
import functools
import logging
import operator
import re
import sys
import threading
import types
import warnings
import weakref
from typing import Any

import numpy as np

from dpt.ir.varying import VARYING
from dpt.runtime.guards.locations import is_a, native_base
from dpt.tensor.tensor import Tensor


class Unguardable(Exception):
    """The body did something whose outcome no guard can check. The text says what."""


class Trust(enum.Enum):
    """How the Python code of a module is treated."""

    USER = enum.auto()
    """Observed, as is every library that is not listed."""
    STANDARD = enum.auto()
    """The standard library, and what the engine uses: observed if observed code calls it."""
    DPT = enum.auto()
    """Layers, optimizers and the like: observed, but for their globals."""
    GLUE = enum.auto()
    """Observed as dpt is, if observed code calls it."""
    ENGINE = enum.auto()
    """It reads only its arguments, and what the tracer itself keeps track of."""
    PURE = enum.auto()
    """It reads only its arguments, but may read their attributes too."""
    IGNORED = enum.auto()
    """Neither it nor what it calls bears on the result. Most of it is output."""


_MODULES = {
    Trust.DPT: "dpt dpt.onnx.importing.layer dpt.runtime.data_parallel dpt.runtime.guards.observer",
    Trust.GLUE: "contextlib",
    Trust.ENGINE: """dpt.autodiff dpt.backends dpt.compiler dpt.control_flow dpt.cpp_extension
        dpt.ir dpt.onnx.importing dpt.ops dpt.optimizer.update dpt.runtime dpt.settings dpt.static
        dpt.tensor dpt.unique_name""",
    Trust.PURE: "numpy ml_dtypes re",
    Trust.STANDARD: """collectives cuda cupy cupyx mpi4py threadpoolctl numpy.lib._datasource
        numpy.lib._npyio_impl numpy._core.memmap""",  # the last three read files
    Trust.IGNORED: """abc importlib._bootstrap _frozen_importlib _frozen_importlib_external logging
        warnings _py_warnings traceback tqdm loguru structlog rich absl.logging tensorboardX
        visualdl torch.utils.tensorboard dpt.progress dpt.tensor.foreign collectives.environment""",
}
_TRUST = {module: trust for trust, modules in _MODULES.items() for module in modules.split()}


@functools.cache
def trust_in(module: str | None) -> Trust:
    if module is None:
        return Trust.USER
    if module.startswith("namedtuple_"):  # the generated constructor
        return Trust.ENGINE
    if module in _TRUST:
        return _TRUST[module]
    if "." in module:
        return trust_in(module.rpartition(".")[0])
    return Trust.STANDARD if module in sys.stdlib_module_names else Trust.USER


_PURE_PACKAGES = """builtins abc array binascii bisect blake2 cmath codecs collections copyreg
    datetime decimal functools hashlib heapq io itertools json math ml_dtypes numpy operator pickle
    random re sre stat statistics string struct types typing unicodedata weakref zlib"""
_PURE_NAMES = """allocate_lock lock RLock get_ident _path_normpath _path_splitroot_ex fspath
    exc_info exception intern _getframe _getframemodulename sleep ContextVar"""
_IMPURE_NAMES = """input breakpoint open open_code FileIO fromfile now today utcnow sample ranf
    get_state get_bit_generator __subclasses__ locked"""
_PURE_PACKAGE, _PURE, _IMPURE = (
    set(x.split()) for x in (_PURE_PACKAGES, _PURE_NAMES, _IMPURE_NAMES)
)
_DUCK_TYPED_PACKAGES = {"builtins", "collections", "functools", "itertools", "math", "operator"}


def is_pure(function: Any) -> bool:
    """Whether a callable written in C reads nothing but its arguments and its own object."""
    name, owner, package = _origin_of(function)
    if name in _PURE or (owner and issubclass(owner, _LOCKS)):
        return name not in _IMPURE
    return package in _PURE_PACKAGE and name not in _IMPURE


def takes_varyings(function: Any) -> bool:
    """Whether a callable written in C treats a size that varies as the number that it is."""
    name, _, package = _origin_of(function)
    return package in _DUCK_TYPED_PACKAGES and name not in ("type", "id", "is_", "is_not")


def _origin_of(function: Any) -> tuple[str | None, Any, str]:
    """Its name, its class if it has one, and its package."""
    name, owner = getattr(function, "__name__", None), getattr(function, "__objclass__", None)
    if isinstance(function, type):
        owner = native_base(function)
        name = owner.__name__
    elif name is None or isinstance(function, np.ufunc):
        owner = native_base(type(function))
    elif owner is None and isinstance(bound := getattr(function, "__self__", None), type):
        owner = native_base(bound)
    module = getattr(owner or function, "__module__", None) or ""
    return name, owner, module.partition(".")[0].lstrip("_")


def unbound(function: Any) -> tuple[Any, ...]:
    """A C type's method and its object, as in `dict.get, options`. Else the function alone."""
    owner = function.__self__
    if not is_a(owner, (type(None), types.ModuleType)):
        for base in type(owner).__mro__:
            member: Any = base.__dict__.get(function.__name__)
            # Without `base`, Python 3.11 and 3.12 crash on methods such as `Pattern.sub`.
            if is_a(member, NATIVE_METHODS) and member.__get__(owner, base) == function:
                return member, owner
    return (function,)


def require_pure(function: Any) -> None:
    if not is_pure(function):
        name = getattr(function, "__qualname__", type(function).__name__)
        module = getattr(function, "__module__", None)
        raise Unguardable(f"calls {f'{module}.' if module else ''}{name}, whose result may change")


def is_reflective(function: Any) -> bool:
    """Whether a callable written in C may read any attribute of its arguments."""
    if type(function) in (operator.attrgetter, operator.methodcaller):
        return True
    return issubclass(type(function), NATIVE_FUNCTIONS) and function.__name__ in _REFLECTIVE


_REFLECTIVE = {"getattr", "hasattr", "vars", "dir", "format", "format_map", "dumps"}
_REFLECTIVE |= {"__reduce__", "__reduce_ex__", "__getstate__"}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
NATIVE_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType)
NATIVE_FUNCTIONS = (*NATIVE_METHODS, *NATIVE_BOUND)
NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)

VALUES = {bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)}
VALUES |= VARYING
"""Types whose objects have nothing that could change."""
STATELESS = (
    *(*VALUES, *_LOCKS, *NATIVE_METHODS, *NATIVE_FIELDS, Tensor, np.generic, np.dtype, np.ufunc),
    *(type(np.sum), type, types.FunctionType, types.ModuleType, types.CodeType, types.UnionType),
    *(types.GenericAlias, BaseException, re.Pattern, decimal.Decimal, property, threading.local),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(types.FrameType, types.TracebackType, types.ClassMethodDescriptorType),
    getattr(builtins, "sentinel", type(None)),  # since Python 3.15
)
"""Types whose objects keep no state but their attributes. The tracer sees to tensors."""
CONTAINERS = (dict, list, set, collections.deque)
WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, functools.partial, types.MethodType, *NATIVE_BOUND, staticmethod),
    *(classmethod, types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
)
"""Types whose objects only hold on to others, for good."""

LOOKUPS = (type(functools.cache(len)), weakref.ref)
"""Callables that give the same object again until something changes, so a guard may call them."""
LOOKUP_METHODS = (
    contextvars.ContextVar.get,
    logging.Logger.isEnabledFor,
    logging.Logger.getEffectiveLevel,
    sys.getrecursionlimit,
)

ASKS_CLASS = (isinstance, issubclass, callable, type)
READS_NO_ARGUMENT = (
    *(isinstance, issubclass, callable, id, type, super, object, eval, exec, slice),
    *(functools.partial, types.MethodType, types.SimpleNamespace, weakref.ref, object.__new__),
)
ONLY_ITERATES = (enumerate, zip, reversed, iter, next, list, tuple)
VIEWS = {"keys", "values", "items", "__iter__", "__reversed__"}
MAY_VIEW = {"reshape", "transpose", "swapaxes", "squeeze", "ravel"}
ONLY_ADDS = {"append", "appendleft", "extend", "add", "__iadd__"}
OUTPUT = (print, warnings.warn, warnings.warn_explicit)
OUTPUT_METHODS = {"write", "writelines", "flush", "close", "__enter__", "__exit__"}
