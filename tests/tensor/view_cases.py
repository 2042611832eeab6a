"""Statements that write to views. They run alike in dpt, Paddle and, mostly, PyTorch.

`python view_cases.py` checks them all, eagerly and in steps, on however many workers it is given.
`record(paddle)` made `view_results.json`.
"""

import json
import os
import warnings
from pathlib import Path

import numpy as np

START = np.arange(12, dtype="float32").reshape(3, 4)
BATCH = np.arange(20, dtype="float32").reshape(5, 4) % 7 - 2

# `z` is a tensor, `w` a trainable one, `v` the batch's column sums and `i` a 1 of shape [].
WRITES = [
    "z[0][1] = 5",
    "z[1:][:, 2] = v[:2]",
    "z[i][1:] = v[0]",
    "z[:, i][0] = 9",
    "z[np.int64(2)][..., 3] = 9",
    "z[None][0][::-1][0] = v",
    "z[...][0] = v",
    "z[0][[1, 3]] = 7",
    "z[1][v > 4] = 7",
    "z[0][1] += 1",
    "z[1:][0][2:] *= v[0]",
    "z[0][0], z[1][1] = 8, 9",
    "z.reshape([-1])[5] = 9",
    "lib.reshape(x=z, shape=[2, 6])[1] = 9",
    "z.flatten()[-1] = 9",
    "z.unsqueeze(0).squeeze(0)[0] = v",
    "z.transpose([1, 0])[0] = 9",
    "z.T[1][2] = 9",
    "z.t()[:, 0] = v",
    "z.unbind(1)[2][0] = 9",
    "next(iter(z))[1] = 9",
    "z.data[0][1] = 9",
    "z.detach()[0] = v",
    "z.detach()[0] -= v",
    "z.detach().zero_()",
    "z[1].detach().fill_(3)",
    "z[:, 1].zero_()",
    "z[0].add_(v)",
    "z[0].subtract_(v)",
    "z[1].multiply_(v)",
    "z[1].divide_(v * 0 + 2)",
    "z[2].scale_(2.0, bias=1.0)",
    "z[2].lerp_(v, 0.5)",
    "z[0].add_(z[1])",
    "z[0].scale_(0.5).add_(v).multiply_(v)",
    "z[0].zero_() if len(z) else z[1].zero_()",
    "z[0].set_value(v)",
    "z.detach().set_value(z * 2)",
    "lib.assign(v, z[1])",
    "lib.assign(v, output=z[2])",
    "[z][0][1][2] = 9",
    "(lambda: z[1])()[2] = 9",
    "for k in range(3): z[k][k] = v[k]",
    "w.data[0].zero_()",
    "w.detach().zero_()",
    "w.detach()[1] -= v",
    "w.reshape([-1])[0] = 9",
    "w[0][1] = 9",
    "with lib.no_grad(): w[2].add_(v)",
    "(w * v).sum().backward(); w.grad[0][1] = 9; z[:] = w.grad",
    "(w * v).sum().backward(); w.grad.detach()[1:].zero_(); z[:] = w.grad",
    "h = w * v; h.detach()[0] = 9; (h * h).sum().backward(); z[:] = w.grad",
    # These are copies in Paddle too.
    "z[[0, 1]][0] = 9",
    "z[i.reshape([1])].zero_()",
    "z.flip(0)[0] = 9",
    "z.expand([3, 4])[0] = 9",
    "z.clone().zero_()",
]

# Paddle refuses these, copies in them, or leaves the write out of the gradient.
AS_IN_PYTORCH = [
    "z.chunk(2, 1)[1][0] = 9",
    "w.data[0] -= v",
    "w.data[0] = w.data[1]",
    "h = w * v; h[0][1] = 9; (h * h).sum().backward(); z[:] = w.grad",
    "h = w * v; h.T[1:][0] = w[:, 0] * 3; (h * h).sum().backward(); z[:] = w.grad",
    "h = w * v; h[0].add_(w[1]).add_(w[2]); (h * h).sum().backward(); z[:] = w.grad",
    "h = w * v; h[1][2] += w[0][1]; (h * h).sum().backward(); z[:] = w.grad",
    "h = z * 0; h.reshape([-1])[2:6] = w[1] * v; (h * h).sum().backward(); z[:] = w.grad",
]

RESULTS = Path(__file__).with_name("view_results.json")


def program(statement, lib):
    """A function that runs the statement on a batch, and the tensors `z` and `w` that it writes."""
    make = getattr(lib, "to_tensor", None) or lib.tensor
    z, w = make(START), make(START)
    if lib.__name__ == "torch":
        w.requires_grad = True
    else:
        w.stop_gradient = False
    names = {"lib": lib, "np": np, "z": z, "w": w, "i": make(1)}
    exec(f"def body(batch):\n    v = batch.sum(0)\n    {statement}", names)
    return names["body"], z, w


def outcome(statement, lib, decorate=lambda body: body):
    body, z, w = program(statement, lib)
    decorate(body)((getattr(lib, "to_tensor", None) or lib.tensor)(BATCH))
    return [z.flatten().tolist(), w.flatten().tolist()]


def record(lib):
    statements = AS_IN_PYTORCH if lib.__name__ == "torch" else WRITES
    return {statement: outcome(statement, lib) for statement in statements}


def expected():
    return json.loads(RESULTS.read_text())


def rows_of_the_batch(dpt, decorate):
    """The base is dealt out among the workers, and a second call replays the trace."""
    w = dpt.to_tensor(START[1], stop_gradient=False)

    @decorate
    def body(batch):
        h = batch * w
        h[3][1] = 5
        h[1:].T[2].scale_(2)
        h.sum().backward()
        return h

    factors = np.ones_like(BATCH)
    factors[3, 1], factors[1:, 2] = 0, 2
    for call in (1, 2):
        wanted = BATCH * START[1] * factors + 5 * (factors == 0)
        np.testing.assert_array_equal(body(dpt.to_tensor(BATCH)), wanted)
        np.testing.assert_array_equal(w.grad, call * (BATCH * factors).sum(0))


if __name__ == "__main__":
    import dpt

    warnings.simplefilter("error")
    ways = [lambda body: body, dpt.data_parallel]
    if "CPU_NUM" not in os.environ:
        ways.append(dpt.data_parallel(trace=False))
    statements = (WRITES + AS_IN_PYTORCH)[:: int(os.environ.get("EVERY", 1))]
    for decorate in ways:
        rows_of_the_batch(dpt, decorate)
        for statement in statements:
            assert outcome(statement, dpt, decorate) == expected()[statement], statement
    print("checked", len(statements))
