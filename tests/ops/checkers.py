"""Holds each rule of an op's declaration to its array kernel, on the op's own samples."""

import itertools

import numpy as np

import dpt
from dpt.ir.dims import with_dim
from dpt.ir.op import Linear
from dpt.ir.placement import PARTIAL
from dpt.tensor.dispatch import apply


def draw(sample, dtype="float64", seed=0):
    random = np.random.default_rng(seed)
    return [
        np.asarray(random.uniform(d.low, d.high, d.shape), dtype)
        if d.kind is float
        else np.asarray(random.integers(d.low, d.high, d.shape), d.kind)
        for d in sample.inputs
    ]


def run_kernel(op, arrays, attrs):
    """The kernel's own result, not converted to the inferred type."""
    with np.errstate(over="ignore"):
        return np.asarray(op.kernel(np, *arrays, **attrs))


def assert_close(actual, expected, note=""):
    """To a few units in the last place of numbers of the samples' size."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    tolerance = {"e": 1e-3, "f": 1e-6, "d": 1e-14}.get(expected.dtype.char)
    if tolerance is None:
        np.testing.assert_array_equal(actual, expected, note, strict=True)
    else:
        np.testing.assert_allclose(
            actual, expected, tolerance, tolerance, err_msg=note, strict=True
        )


def check_type(op):
    for sample, dtype in itertools.product(op.samples, ["float32", "float64"]):
        arrays = draw(sample, dtype)
        result = run_kernel(op, arrays, sample.attrs)
        assert op.result_type(arrays, sample.attrs) == (result.shape, result.dtype)
        if op.view:
            assert np.shares_memory(result, arrays[0])


def check_gradients(op):
    for sample in op.samples:
        arrays = draw(sample)
        wanted = [i for i, a in enumerate(arrays) if a.dtype.kind == "f" and op.gradient(i)]
        check_derivatives(lambda *xs, attrs=sample.attrs: apply(op, *xs, **attrs), arrays, wanted)


def check_derivatives(function, arrays, wanted):
    """The gradient of a random weighting of the result, against central differences."""
    tensors = [dpt.to_tensor(a, stop_gradient=i not in wanted) for i, a in enumerate(arrays)]
    result = function(*tensors)
    weights = np.random.default_rng(1).normal(size=result.shape)
    gradients = dpt.grad(result, [tensors[i] for i in wanted], dpt.to_tensor(weights))

    def nudged(position, element, step):
        moved = [array.copy() for array in arrays]
        moved[position][element] += step
        return (function(*map(dpt.to_tensor, moved)).numpy() * weights).sum()

    for position, gradient in zip(wanted, gradients, strict=True):
        expected = np.zeros_like(arrays[position])
        for element in np.ndindex(expected.shape):
            ahead, behind = (nudged(position, element, step) for step in (1e-6, -1e-6))
            expected[element] = (ahead - behind) / 2e-6
        np.testing.assert_allclose(gradient.numpy(), expected, 1e-6, 1e-7, strict=True)


def check_cuts(op):
    tried = 0
    for sample in op.samples:
        arrays = draw(sample)
        whole = run_kernel(op, arrays, sample.attrs)
        for cut in op.cuts(whole, *arrays, **sample.attrs):
            pieces = list(_pieces(op, arrays, sample.attrs, whole, cut))
            if cut.output is None:
                for piece in pieces:
                    assert_close(piece, whole, str(cut))
            elif cut.output == PARTIAL:
                assert_close(sum(pieces), whole, str(cut))
            else:
                assert_close(np.concatenate(pieces, cut.output), whole, str(cut))
            tried += 1
    assert tried, "no sample can be cut"


def _pieces(op, arrays, attrs, whole, cut):
    """Every cut axis is divided in the same proportions: one part, none, and the rest."""
    joins = isinstance(cut.output, int)
    sizes = [a.shape[axis] for a, axis in zip(arrays, cut.inputs, strict=True) if axis is not None]
    parts = int(np.gcd.reduce(sizes + ([whole.shape[cut.output]] if joins else [])))
    for start, stop in [(0, 1), (1, 1), (1, parts)]:

        def span(size, start=start, stop=stop):
            return range(size * start // parts, size * stop // parts)

        inputs = [
            a if axis is None else a.take(np.array(span(a.shape[axis]), int), axis)
            for a, axis in zip(arrays, cut.inputs, strict=True)
        ]
        shape = whole.shape
        if joins:
            shape = with_dim(shape, cut.output, len(span(shape[cut.output])))
        piece = run_kernel(op, inputs, {**attrs, "shape": shape} if "shape" in attrs else attrs)
        assert piece.shape == shape, cut
        yield piece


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
            a, b, both = (run_kernel(op, arrays, sample.attrs) for arrays in (first, other, added))
            assert_close(a + b, both)


def check_step(op, dtypes):
    """All samples, and their gradients, in one step against eager. Returns the step."""
    cases = [(sample, dtype) for dtype in dtypes for sample in op.samples]

    def body(inputs):
        results = []
        for (sample, _), tensors in zip(cases, inputs, strict=True):
            wanted = [x for i, x in enumerate(tensors) if x.dtype.kind == "f" and op.gradient(i)]
            for x in wanted:
                x.stop_gradient = False
            result = apply(op, *tensors, **sample.attrs)
            results.append(result)
            # Half precision may be rounded after each op of a gradient rule, or only at its end.
            if wanted and wanted[0].dtype != "float16":
                results += dpt.grad(result, wanted, result.detach())
        return results

    def inputs():
        return [[dpt.to_tensor(array) for array in draw(*case)] for case in cases]

    step = dpt.data_parallel(body)
    for position, (actual, expected) in enumerate(zip(step(inputs()), body(inputs()), strict=True)):
        assert_close(actual.numpy(), expected.numpy(), f"result {position}")
    return step
