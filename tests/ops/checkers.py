"""Holds each rule of an op's declaration to its array kernel, on the op's own samples."""

import functools
import itertools
import math

import numpy as np

import dpt
from dpt.ir.op import Linear
from dpt.ir.placement import PARTIAL
from dpt.tensor.dispatch import apply_all
from dpt.testing import check_grad, check_output
from dpt.testing.closeness import Tolerance

# A few units in the last place of numbers of the samples' size.
LIMITS = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-14}


def draw(sample, dtype="float64", seed=0):
    random = np.random.default_rng(seed)
    return [
        np.asarray(random.uniform(d.low, d.high, d.shape), dtype)
        if d.kind is float
        else np.asarray(random.integers(d.low, d.high, d.shape), d.kind)
        for d in sample.inputs
    ]


def run_kernel(op, arrays, attrs):
    """The kernel's own results, not converted to the inferred types."""
    with np.errstate(over="ignore"):
        results = op.kernel(np, *arrays, **attrs)
    return list(map(np.asarray, results if op.several else [results]))


def assert_close(actual, expected, what):
    actual = np.asarray(actual)
    assert actual.dtype == expected.dtype, what
    exact = dict.fromkeys(LIMITS, (0, 0))
    Tolerance(LIMITS, LIMITS, exact).require(actual, expected, (), what, "computed whole")


def differentiable(op, inputs):
    return [
        i for i, x in enumerate(inputs) if x.dtype.kind == "f" and (op.pullback or op.gradient(i))
    ]


def check_type(op):
    for sample, dtype in itertools.product(op.samples, ["float32", "float64"]):
        arrays = draw(sample, dtype)
        results = run_kernel(op, arrays, sample.attrs)
        assert op.result_types(arrays, sample.attrs) == [(x.shape, x.dtype) for x in results]
        if op.view:
            assert np.shares_memory(results[0], arrays[0])


def check_gradients(op):
    for sample in op.samples:
        arrays = draw(sample)
        function = functools.partial(apply_all, op, **sample.attrs)
        check_derivatives(function, arrays, differentiable(op, arrays))


check_derivatives = functools.partial(check_grad, dtypes=["float64"], modes=["eager"])


def check_cuts(op):
    tried = 0
    for sample in op.samples:
        arrays = draw(sample)
        wholes = run_kernel(op, arrays, sample.attrs)
        for cut in op.cuts(wholes if op.several else wholes[0], *arrays, **sample.attrs):
            by_result = zip(*_pieces(op, arrays, sample.attrs, wholes, cut), strict=True)
            for joint, pieces, whole in zip(cut.outputs, by_result, wholes, strict=True):
                if joint is None:
                    for piece in pieces:
                        assert_close(piece, whole, str(cut))
                elif joint == PARTIAL:
                    assert_close(sum(pieces), whole, str(cut))
                else:
                    assert_close(np.concatenate(pieces, joint), whole, str(cut))
            tried += 1
    assert tried, "no sample can be cut"


def _pieces(op, arrays, attrs, wholes, cut):
    """Every cut axis is divided in the same proportions: one part, none, and the rest."""
    axes = zip((*arrays, *wholes), (*cut.inputs, *cut.outputs), strict=True)
    parts = math.gcd(*(a.shape[axis] for a, axis in axes if isinstance(axis, int)))
    for start, stop in [(0, 1), (1, 1), (1, parts)]:

        def part(array, axis, start=start, stop=stop):
            if not isinstance(axis, int):
                return array
            size = array.shape[axis]
            return array.take(np.arange(size * start // parts, size * stop // parts), axis)

        shapes = [x.shape for x in map(part, wholes, cut.outputs)]
        own = {**attrs, "shape": shapes[0]} if "shape" in attrs else attrs
        pieces = run_kernel(op, list(map(part, arrays, cut.inputs)), own)
        assert [piece.shape for piece in pieces] == shapes, cut
        yield pieces


def check_linearity(op):
    for sample in op.samples:
        first, second = draw(sample), draw(sample, seed=1)
        positions = range(len(first))
        groups = {
            Linear.JOINTLY: [positions],
            Linear.IN_EACH: [[position] for position in positions],
            Linear.IN_FIRST: [[0]],
        }
        for group in groups[op.linear]:
            other = [second[i] if i in group else first[i] for i in positions]
            added = [first[i] + second[i] if i in group else first[i] for i in positions]
            results = (run_kernel(op, arrays, sample.attrs) for arrays in (first, other, added))
            for a, b, both in zip(*results, strict=True):
                assert_close(a + b, both, "The sum of two results")


def all_samples(op, dtypes):
    """One function that gives every sample's results and gradients, and its inputs."""
    cases = [(sample, dtype) for dtype in dtypes for sample in op.samples]

    def function(*inputs):
        found = []
        for (sample, _), tensors in zip(cases, inputs, strict=True):
            wanted = [tensors[i] for i in differentiable(op, tensors)]
            for x in wanted:
                x.stop_gradient = False
            results = apply_all(op, *tensors, **sample.attrs)
            found += results
            # Half precision may be rounded after each op of a gradient rule, or only at its end.
            if wanted and wanted[0].dtype != "float16":
                found += dpt.grad(results, wanted, [x.detach() for x in results])
        return found

    return function, [tuple(draw(*case)) for case in cases]


def check_modes(op, dtypes, modes, places=None):
    """Against an eager run on the CPU."""
    function, inputs = all_samples(op, dtypes)
    check_output(
        function, inputs, dtypes=[None], modes=modes, places=places, rtol=LIMITS, atol=LIMITS
    )


def check_workers(op):
    """As a step on this job's workers, against eager. Returns the step's explanation."""
    function, inputs = all_samples(op, ["float64"])
    expected = function(*(tuple(map(dpt.to_tensor, arrays)) for arrays in inputs))
    step = dpt.data_parallel(function)
    check_output(step, inputs, expected, modes=["eager"], places="cpu", rtol=LIMITS, atol=LIMITS)
    return step.explain()
