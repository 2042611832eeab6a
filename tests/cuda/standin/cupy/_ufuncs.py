"""Elementwise functions, with only the methods and keywords that CuPy's have."""

import functools

import numpy as np

import cupy
from cupy._array import ndarray
from cupy._forward import compute, rehearse, require_device
from cupy._indexing import scatter

_NAMES = """
abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_not
bitwise_or bitwise_xor cbrt ceil copysign cos cosh divide equal exp exp2 expm1 fabs floor
floor_divide fmax fmin fmod greater greater_equal hypot invert isfinite isinf isnan left_shift less
less_equal log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum
minimum mod multiply negative nextafter not_equal positive pow power reciprocal remainder
right_shift rint sign signbit sin sinh sqrt square subtract tan tanh true_divide trunc
"""


def weakened(operands):
    """A Python number takes the type of a bfloat16 array, which NumPy does not know to do."""
    for x in operands:
        if not isinstance(x, ndarray | np.generic | int | float | complex):
            raise TypeError(f"Unsupported type {type(x)}")
    if {x.dtype.name for x in operands if hasattr(x, "dtype")} - {"bool"} != {"bfloat16"}:
        return operands
    return [x if hasattr(x, "dtype") else np.dtype("bfloat16").type(float(x)) for x in operands]


class ufunc:
    def __init__(self, function):
        self._function, self.__name__, self.nin = function, function.__name__, function.nin

    def __call__(self, *args, out=None, dtype=None, casting="same_kind"):
        if len(args) == self.nin + 1 and out is None:
            *args, out = args
        if len(args) != self.nin:
            raise TypeError(f"Wrong number of arguments for {self.__name__!r}.")
        function, args = functools.partial(self._function, dtype=dtype), weakened(args)
        if out is not None:
            require_device(out)
            if not np.can_cast(rehearse(function, *args).dtype, out.dtype, casting):
                raise TypeError(f"The result cannot be coerced to {out.dtype} ({casting}).")
        return compute(function, *args, out=out)

    def at(self, a, indices, b=None):
        require_device(a)
        scatter(self._function.at, a, indices, b)

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        self._require("reduce", "add", "multiply")
        return (array.sum if self.__name__ == "add" else array.prod)(axis, dtype, out, keepdims)

    def accumulate(self, array, axis=0, dtype=None, out=None):
        self._require("accumulate", "add", "multiply")
        return (array.cumsum if self.__name__ == "add" else array.cumprod)(axis, dtype, out)

    def reduceat(self, array, indices, axis=0, dtype=None, out=None):
        """CuPy takes differences of one running sum: digits are lost, and a NaN spreads."""
        self._require("reduceat", "add")

        def differences(array, starts):
            rows = np.moveaxis(array, axis, 0)
            sums = np.insert(rows.cumsum(0, dtype), 0, 0, 0)
            ends = np.append(starts, len(rows))[1:]
            result = sums.take(ends, 0, mode="wrap") - sums.take(starts, 0, mode="wrap")
            result[starts >= ends] = rows.take(starts[starts >= ends], 0, mode="wrap")
            return np.moveaxis(result, 0, axis)

        require_device(array)
        cupy.asarray([array.shape[axis]])  # CuPy uploads the last end, so this is not capturable
        return compute(differences, array, cupy.asarray(indices), out=out)

    def _require(self, method, *names):
        if self.__name__ not in names:
            raise NotImplementedError(f"`cupy_{self.__name__}.{method}` is not supported yet")


UFUNCS = {name: ufunc(getattr(np, name)) for name in _NAMES.split()}
