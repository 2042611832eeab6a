"""Times every op and its common patterns on one thread, beside eager PyTorch and a plain copy.

    python benchmarks/ops.py [PATTERN ...] [--eager] [--slower]

It needs dpt and torch in one environment. A PATTERN is a regular expression that picks cases of
op_cases.py. Each case runs in a compiled function, forward and then with its gradients, and its
results are checked against PyTorch's. What a step costs whatever its ops is left out. "Copy" is
the time to move as many bytes as its inputs and results have. The status is 1 if a case is slower
than PyTorch, or if an op has no case.
"""

import argparse
import functools
import re
import sys
import time
import warnings

import numpy as np
import threadpoolctl
import torch
from op_cases import CASES, ELSEWHERE, INPUTS, RANDOM_CASES

import dpt
from dpt.ir.body import flattened
from dpt.ir.op import REGISTRY
from dpt.ir.structural import FUSED
from dpt.runtime.execution.binding import run

SECONDS, LEAST_ROUNDS = 0.06, 3  # for each pair of timings
NOISE = 1.1  # a smaller ratio is a tie


@functools.cache
def array(name):
    return INPUTS[name]()


class Case:
    """An expression in one system, with the gradient of its result for each input of floats."""

    def __init__(self, root, tensor, source):
        self.code = compile(source, source, "eval")
        self.inputs = {x: tensor(array(x)) for x in self.code.co_names if x in INPUTS}
        self.floats = [x for name, x in self.inputs.items() if array(name).dtype.kind == "f"]
        # As a function, whose reads a trace can guard.
        names = {"m": root, "F": root.nn.functional, **self.inputs}
        self.function, self.root, self.tensor = eval(f"lambda: {source}", names), root, tensor
        self.grad = dpt.grad if root is dpt else torch.autograd.grad
        self.seed = None

    def turn_gradients_on(self):
        """Returns whether there are any."""
        for x in self.floats:
            x.requires_grad = True
        y = self.function()
        if y.requires_grad:
            seed = self.tensor(np.resize(array("row"), y.shape))
            self.seed = seed.astype(y.dtype) if self.root is dpt else seed.to(y.dtype)
        return y.requires_grad

    def results(self):
        y = self.function()
        return [y] if self.seed is None else [y, *self.grad([y], self.floats, [self.seed])]


def compiled(case):
    """The calls of its plan, which leave its results in state, then those results, and its ops."""
    targets = [dpt.zeros_like(x) for x in case.results()]

    @dpt.jit.compile
    def step():
        for target, result in zip(targets, case.results(), strict=True):
            target.set_value(result)

    step()
    ((traced, plans),) = step._plans.items()
    (plan,) = plans.values()
    operations = [*flattened(traced.program), *flattened(plan._plan.program)]
    operations += [x for loop in operations if loop.op is FUSED for x in loop.attrs["body"]]
    return lambda: run(plan._executable.binding, {}), targets, {x.type for x in operations}


def written(case):
    """PyTorch's results, with views written out as a step's are."""
    given = [*case.inputs.values(), *([] if case.seed is None else [case.seed])]
    taken = {x.untyped_storage().data_ptr() for x in given}
    return [
        x.clone()
        if x.is_contiguous() and x.untyped_storage().data_ptr() in taken
        else x.contiguous()
        for x in case.results()
    ]


def least_times(*functions):
    """They take turns, so that a drift in the machine's speed meets both."""
    rounds, end = [], time.thread_time() + SECONDS
    while len(rounds) < LEAST_ROUNDS or time.thread_time() < end:
        readings = [time.thread_time()]
        for function in functions:
            function()
            readings.append(time.thread_time())
        rounds.append(np.diff(readings))
    return np.min(rounds, 0)


def check(source, found, expected):
    """The results only: where elements tie, the two systems' gradients may differ."""
    if not any(word in source for word in RANDOM_CASES):
        found, expected = found.astype("float64").numpy(), expected.detach().double().numpy()
        np.testing.assert_allclose(
            found, expected, 1e-3, 1e-4 * abs(expected).max(), err_msg=source
        )


def measure(source, is_eager, covered):
    """Yields the seconds of dpt and of PyTorch, and the bytes: forward, and then with gradients."""
    own, peer = Case(dpt, dpt.to_tensor, source), Case(torch, torch.tensor, CASES[source])
    for is_backward in (False, True):
        if is_backward and not (own.turn_gradients_on() and peer.turn_gradients_on()):
            return
        if is_eager:
            step, results = lambda: [x.detach() for x in own.results()], own.results()
        else:
            step, results, ops = compiled(own)
            covered |= ops
        check(source, results[0], peer.function())
        tensors = [*own.inputs.values(), *results, *results[:is_backward]]
        times = least_times(step, lambda: written(peer))
        yield *times, sum(x.size * x.dtype.itemsize for x in tensors)


def bandwidth():
    """Two copies take turns, as the two systems do."""
    copies = [functools.partial(np.copyto, np.empty_like(array(x)), array(x)) for x in "xy"]
    return 2 * array("x").nbytes / least_times(*copies)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN")
    parser.add_argument("--eager", action="store_true", help="in place of a compiled function")
    parser.add_argument("--slower", action="store_true", help="show only the cases that lose")
    options = parser.parse_args()
    threadpoolctl.threadpool_limits(1)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)

    speed, covered, ratios = bandwidth(), set(), {}
    print(f"A copy moves {speed / 1e9:.1f} GB/s. Times are in ms.\n")
    print("| Case | Forward | PyTorch | Copy | Ratio | With gradients | PyTorch | Copy | Ratio |")
    print("| --- |" + " ---: |" * 8)
    for source in CASES:
        if re.search("|".join(options.patterns), source):
            rows = list(measure(source, options.eager, covered))
            ratios[source] = [own / peer for own, peer, _ in rows]
            cells = [(1e3 * own, 1e3 * peer, 1e3 * n / speed, own / peer) for own, peer, n in rows]
            if not options.slower or max(ratios[source]) > NOISE:
                figures = " | ".join(f"{x:.2f}" for x in np.ravel(cells))
                print(f"| `{source.replace('|', chr(92) + '|')}` | {figures} |", flush=True)

    every = np.concatenate(list(ratios.values()))
    print(
        f"\n{np.sum(every > NOISE)} of {len(every)} timings take over {NOISE} times PyTorch's. The "
        f"ratios' geometric mean is {np.exp(np.log(every).mean()):.2f}, and the largest "
        f"{every.max():.2f}."
    )
    missing = set()
    if not (options.patterns or options.eager):
        for where, names in ELSEWHERE.items():
            print(f"Timed by {where}: {names}")
        known = covered.union(*map(str.split, ELSEWHERE.values()))
        missing = {name for name, op in REGISTRY.items() if op.kernel} - known
        print(f"Ops with no case: {' '.join(sorted(missing)) or 'none'}")
    return int(bool(missing) or every.max() > NOISE)


if __name__ == "__main__":
    sys.exit(main())
