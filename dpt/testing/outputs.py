"""Checks a function's results against a reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpt.ir.kinds import is_float
from dpt.places import CPUPlace
from dpt.tensor.dtypes import float64
from dpt.tensor.tensor import Tensor
from dpt.testing.cases import Arrays, Case, Inputs, in_type, named_results
from dpt.testing.closeness import Limit, Tolerance
from dpt.testing.modes import USUAL_MODES, Body, Places, Way, ways_of

_TOLERANCES = {
    "bfloat16": (1e-2, 1e-2),
    "float16": (1e-3, 1e-3),
    "float32": (1e-5, 1e-6),
    "float64": (1e-10, 1e-12),
}


def check_output(
    function: Callable[..., Any],
    inputs: Inputs,
    reference: Any = None,
    *,
    attrs: Mapping[str, Any] | None = None,
    dtypes: Sequence[DTypeLike | None] | None = None,
    places: Places = None,
    modes: Sequence[str] = USUAL_MODES,
    rtol: Limit = None,
    atol: Limit = None,
) -> None:
    """Raise AssertionError unless `function(*inputs, **attrs)` is right in every way to run it.

    `reference` is a function of NumPy arrays with the same arguments, or the expected results. With
    none, they are those of an eager run on the CPU. The manual's page on testing ops has the rest.

    Example:
        >>> dpt.testing.check_output(dpt.tanh, [np.array([0.5, 2.0])], np.tanh, modes=["eager"])
    """
    case, ways = Case(inputs, attrs), ways_of(modes, places)
    body, tolerance = body_of(case, function), Tolerance(rtol, atol, _TOLERANCES)
    is_fixed = reference is not None and not callable(reference)
    for dtype in case.trial_types([None] if is_fixed and dtypes is None else dtypes):
        arrays = in_type(case.arrays, dtype)
        if reference is None:
            expected, source = Way("eager", CPUPlace()).run(body, arrays), "eagerly on the CPU"
            float_types = set()
        else:
            given = reference if is_fixed else case.bound(reference)(*widened(arrays).values())
            expected, source = as_arrays(given), "in the reference"
            float_types = {x.dtype for x in arrays.values() if is_float(x.dtype)}
        for way in ways:
            results, where = way.run(body, arrays), way.told(arrays)
            if len(results) != len(expected):
                raise AssertionError(
                    f"There are {len(results)} results {where}, not {len(expected)} as {source}."
                )
            for name, wanted in zip(_paired(results, expected), expected.items(), strict=True):
                found, (shown, array) = results[name], wanted
                what = f"{where.capitalize()}, {shown}"
                is_as_inputs = is_float(array.dtype) and found.dtype in float_types
                if found.dtype != array.dtype and not is_as_inputs:
                    raise AssertionError(f"{what} is {found.dtype}, not {array.dtype} as {source}.")
                tolerance.require(found, array, arrays.values(), what, source)


def body_of(case: Case, function: Callable[..., Any]) -> Body:
    call = case.bound(function)

    def body(*tensors: Tensor) -> dict[str, Tensor]:
        results = named_results(call(*tensors))
        for name, result in results.items():
            if not isinstance(result, Tensor):
                raise TypeError(f"The function's {name} is {type(result).__name__}, not a tensor.")
        if not results:
            raise TypeError("The function returned no tensor, so there is nothing to check.")
        return results

    return body


def widened(arrays: Arrays) -> Arrays:
    """A reference gets the same numbers as the op, but rounds less on the way."""
    return {name: x.copy() for name, x in in_type(arrays, float64).items()}


def as_arrays(returned: Any) -> Arrays:
    return {name: np.array(x) for name, x in named_results(returned).items()}


def _paired(results: Arrays, expected: Arrays) -> list[str]:
    """The result for each expected one: by name if they have the same names, and else in order."""
    return list(expected if results.keys() == expected.keys() else results)
