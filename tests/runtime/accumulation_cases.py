"""Gradients that stay with the workers between calls. Each case is compared with eager code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dpt
from dpt import nn, static
from dpt.ir.structural import COLLECTIVES
from dpt.nn import functional as F
from tests.plans import plan_of

RANDOM = np.random.default_rng(0)
BATCHES = [
    (RANDOM.normal(size=(n, 6)).astype("float32"), RANDOM.integers(3, size=n)) for n in (5, 2, 5)
]
UNCOMPILED = static.ExecutionStrategy(use_compiled_plan=False)
DEFERRING = static.BuildStrategy(defer_gradient_sync=True)


class Training:
    def __init__(self, in_steps, execution=UNCOMPILED):
        dpt.seed(1)
        self.model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1D(9), nn.Linear(9, 3))
        self.weight = self.model[0].weight
        self.optimizer = dpt.optimizer.Momentum(0.1, parameters=self.model.parameters())
        if in_steps:
            self.add = dpt.data_parallel(
                self.add, build_strategy=DEFERRING, exec_strategy=execution
            )
            self.apply = dpt.data_parallel(self.apply, exec_strategy=execution)

    def add(self, x, y, applies=False):
        loss = F.cross_entropy(self.model(x), y) + 0.1 * self.weight.square().sum()
        loss.backward()
        if applies:
            self.update()
        return loss

    def update(self):
        self.optimizer.step()
        self.optimizer.clear_grad()

    apply = update


def in_the_last_call(run, folder):
    for position, batch in enumerate(BATCHES * 2):
        run.add(*batch, position % 3 == 2)


def in_another_step(run, folder):
    for _ in range(2):
        for batch in BATCHES:
            run.add(*batch)
        run.apply()


def eagerly(run, folder):
    for _ in range(2):
        for batch in BATCHES:
            run.add(*batch)
        run.update()


def in_an_untraced_step(run, folder):
    run.add(*BATCHES[0])
    dpt.data_parallel(run.update, trace=False)()


def after_reads_and_writes(run, folder):
    run.add(*BATCHES[0])
    first = run.weight.grad
    run.add(*BATCHES[1])
    run.model[2].bias.grad.scale_(3)
    run.add(*BATCHES[2])
    run.weight.grad = run.weight.grad - 2 * first
    run.apply()


def after_a_failure_and_a_fresh_start(run, folder):
    run.model.eval()  # eager code would update the statistics before it fails
    run.add(*BATCHES[2])
    run.optimizer.clear_grad()
    run.add(*BATCHES[0])
    run.add(*BATCHES[0])
    with pytest.raises(ValueError, match="out of range"):
        run.add(BATCHES[0][0], BATCHES[0][1] + 3)
    run.apply()


def after_a_checkpoint(run, folder):
    checkpointer = dpt.Checkpointer(folder, model=run.model, optimizer=run.optimizer)
    run.add(*BATCHES[0])
    checkpointer.save()
    run.add(*BATCHES[1])
    checkpointer.restore()
    run.add(*BATCHES[2], True)


WAYS = [
    *(in_the_last_call, in_another_step, eagerly, in_an_untraced_step, after_reads_and_writes),
    *(after_a_failure_and_a_fresh_start, after_a_checkpoint),
]


def check(way, folder, execution=UNCOMPILED):
    runs = Training(False), Training(True, execution)
    for number, run in enumerate(runs):
        way(run, f"{folder}/{way.__name__}{number}")
    for expected, found in zip(*(run.model.state_dict().values() for run in runs), strict=True):
        assert_allclose(found.numpy(), expected.numpy(), 1e-4, 1e-5)
    return runs[1]


def elements_sent(step):
    collectives = plan_of(step).program.of(*COLLECTIVES)
    return sum(np.prod(y.shape) for x in collectives for y in x.outputs)


def check_traffic():
    run = Training(True)
    for batch in BATCHES:
        run.add(*batch)
        assert elements_sent(run.add) <= 4 + 4 * 9  # the loss, counts, a probe, batch norm's sums
    run.apply()
    assert elements_sent(run.apply) == sum(p.size for p in run.model.parameters() if p.trainable)


if __name__ == "__main__":
    import sys

    check_traffic()
    for way in WAYS:
        check(way, sys.argv[1], None if way is in_the_last_call else UNCOMPILED)
