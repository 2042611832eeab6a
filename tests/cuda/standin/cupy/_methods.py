"""Gives the array its operators, and the methods that are also functions."""

from cupy import _indexing
from cupy._array import ndarray
from cupy._functions import FUNCTIONS
from cupy._ufuncs import UFUNCS

_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_OTHER_OPERATORS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}
_METHODS = """
all any argsort cumprod cumsum dot max mean min nonzero prod repeat round searchsorted std sum var
"""


def _operator(ufunc, self, *others):
    if any(getattr(other, "__array_ufunc__", True) is None for other in others):
        return NotImplemented
    return ufunc(self, *others)


def _method(function, *leading):
    return lambda *args, **kwargs: function(*leading, *args, **kwargs)


def _arg(name, self, axis=None, out=None, dtype=None, keepdims=False):
    return FUNCTIONS[name](self, axis, dtype, out, keepdims)


def _clip(self, min=None, max=None, out=None):
    return FUNCTIONS["clip"](self, min, max, out)


def attach():
    methods = {name: _method(FUNCTIONS[name]) for name in _METHODS.split()}
    methods |= {name: _method(_arg, name) for name in ("argmax", "argmin")}
    for name, ufunc in (_ARITHMETIC | _OTHER_OPERATORS).items():
        methods[f"__{name}__"] = _method(_operator, UFUNCS[ufunc])
    for name, ufunc in _ARITHMETIC.items():
        methods[f"__r{name}__"] = lambda self, x, f=UFUNCS[ufunc]: f(x, self)
        methods[f"__i{name}__"] = lambda self, x, f=UFUNCS[ufunc]: f(self, x, self)
    methods |= {
        "__matmul__": FUNCTIONS["matmul"],
        "__getitem__": _indexing.getitem,
        "__setitem__": _indexing.setitem,
        "take": _indexing.take,
        "clip": _clip,
    }
    for name, method in methods.items():
        setattr(ndarray, name, method)
