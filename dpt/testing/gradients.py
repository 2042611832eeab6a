"""Checks a function's gradients against central differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dpt.autodiff.reverse import grad
from dpt.ir.kinds import DType, is_float
from dpt.ops.creation import to_tensor, zeros_like
from dpt.tensor.tensor import Tensor
from dpt.testing.cases import Arrays, Case, Inputs, choices, in_type
from dpt.testing.closeness import Limit, Tolerance
from dpt.testing.modes import USUAL_MODES, Places, Way, ways_of
from dpt.testing.outputs import as_arrays, body_of, widened

_TOLERANCES = {
    "bfloat16": (5e-2, 5e-2),
    "float16": (1e-2, 1e-2),
    "float32": (1e-4, 1e-5),
    "float64": (1e-6, 1e-7),
}


def check_grad(
    function: Callable[..., Any],
    inputs: Inputs,
    inputs_to_check: Sequence[int | str] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
    dtypes: Sequence[DTypeLike | None] | None = None,
    places: Places = None,
    modes: Sequence[str] = USUAL_MODES,
    rtol: Limit = None,
    atol: Limit = None,
    delta: float = 1e-6,
) -> None:
    """Raise AssertionError unless the gradients of `function(*inputs, **attrs)` are right.

    They are those of a random weighting of the results, together and each alone. The differences
    are taken in float64, `delta` to each side: of `reference` if there is one, else of `function`.
    """
    if not delta > 0:
        raise ValueError(f"delta must be above 0, not {delta}.")
    case, ways = Case(inputs, attrs), ways_of(modes, places)
    types, checked = case.trial_types(dtypes), _checked(case, inputs_to_check)
    point, forward = _held_by_all(case.arrays, types), body_of(case, function)

    def tracked(*tensors: Tensor) -> dict[str, Tensor]:
        for name, tensor in zip(point, tensors, strict=True):
            tensor.stop_gradient = name not in checked
        return forward(*tensors)

    def evaluate(arrays: Arrays) -> Arrays:
        if reference is None:
            return Way("eager", ways[0].place).run(tracked, arrays)
        return as_arrays(case.bound(reference)(*widened(arrays).values()))

    random, results = np.random.default_rng(1), evaluate(widened(point))
    weights = {n: random.normal(size=x.shape) for n, x in results.items() if is_float(x.dtype)}
    if not weights:
        raise ValueError("The function has no float result, so it has no gradient to check.")
    weights = widened(_held_by_all(weights, types))
    # A rule for several results must also cope when only one of them has a gradient.
    groups = {"": list(weights)}
    groups |= {f" through {name} alone": [name] for name in weights if len(weights) > 1}

    def body(*tensors: Tensor) -> dict[str, Tensor]:
        outputs = dict(zip(results, tracked(*tensors).values(), strict=True))
        sources = [x for name, x in zip(point, tensors, strict=True) if name in checked]
        gradients = {}
        for through, group in groups.items():
            seeds = [to_tensor(weights[name], outputs[name].dtype) for name in group]
            found = grad([outputs[name] for name in group], sources, seeds, True, allow_unused=True)
            for name, x, g in zip(checked, sources, found, strict=True):
                if g is None and not through:
                    raise AssertionError(
                        f"No gradient reaches {name}. If none should, leave it out of "
                        "inputs_to_check."
                    )
                gradients[name + through] = zeros_like(x) if g is None else g
        return gradients

    slopes = {name: _slopes(evaluate, widened(point), name, weights, delta) for name in checked}
    tolerance = Tolerance(rtol, atol, _TOLERANCES)
    for arrays in (in_type(point, dtype) for dtype in types):
        for way in ways:
            gradients = way.run(body, arrays)
            for name, through in ((name, through) for through in groups for name in checked):
                found = gradients[name + through]
                what = f"{way.told(arrays).capitalize()}, the gradient of {name}{through}"
                if found.dtype != arrays[name].dtype:
                    raise AssertionError(f"{what} is {found.dtype}, not {arrays[name].dtype}.")
                expected = np.asarray(sum(slopes[name][result] for result in groups[through]))
                tolerance.require(found, expected, arrays.values(), what, "by finite differences")


def _checked(case: Case, keys: Sequence[int | str] | None) -> list[str]:
    """The names of the float arrays in those inputs, in the order of `case.arrays`."""
    chosen = list(case.inputs) if keys is None else choices("inputs_to_check", keys)
    if unknown := [key for key in chosen if key not in case.inputs]:
        raise ValueError(f"There is no input {unknown[0]!r}; the inputs are {list(case.inputs)}.")
    floats = {
        key: [name for name, _ in case.arrays_in(key) if is_float(case.arrays[name].dtype)]
        for key in case.inputs
        if key in chosen
    }
    bare = [key for key, names in floats.items() if not names]
    if len(bare) == len(floats) or (bare and keys is not None):
        raise ValueError(f"Inputs {bare} hold no float array, so they have no gradient to check.")
    return [name for names in floats.values() for name in names]


def _held_by_all(arrays: Arrays, types: Sequence[DType | None]) -> Arrays:
    """Rounded to numbers that all the types have, so that one set of differences serves them."""
    rounded = arrays
    for dtype in types:
        rounded = in_type(rounded, dtype)
    return {name: x.astype(arrays[name].dtype) for name, x in rounded.items()}


def _slopes(
    evaluate: Callable[[Arrays], Arrays], point: Arrays, name: str, weights: Arrays, delta: float
) -> Arrays:
    """For each result, the gradient of its weighted sum for the input `name`."""
    x = point[name]
    slopes = {result: np.zeros(x.shape) for result in weights}
    for element in np.ndindex(x.shape):
        centre = x[element]
        x[element] = high = centre + delta
        ahead = evaluate(point)
        x[element] = low = centre - delta
        behind = evaluate(point)
        x[element] = centre
        for result, weight in weights.items():
            # Elements that stay put may be infinite, as under a mask.
            moved = ahead[result] != behind[result]
            change = ahead[result][moved].astype(np.float64) - behind[result][moved]
            slopes[result][element] = (change * weight[moved]).sum() / (high - low)
    return slopes
