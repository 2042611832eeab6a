"""Two copies of a run's parts stand for rank 0's and a survivor's."""

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.checkpoint.digests import Digests
from dpt.checkpoint.parts import Parts


class Average:
    def __init__(self, rank):
        self.rank, self.count, self.best, self.shadow = rank, 0, None, nn.Linear(2, 2)
        self.rng = np.random.default_rng(0)

    def state_dict(self):
        return {}

    def set_state_dict(self, state):
        pass


class Rank:
    def __init__(self, rank):
        self.model, self.average = nn.Linear(2, 2), Average(rank)
        self.optimizer = dpt.optimizer.SGD(0.1, parameters=self.model.parameters())
        self.progress = {"seen": 0, "losses": [], "counts": np.zeros(500), "last": None}
        self.digests = Digests(Parts(dict(vars(self))))
        self.digests.start()

    def iterate(self, step):
        self.average.count += 1
        self.progress["seen"] += 8
        self.progress["losses"].append(1 / step)
        self.progress["last"] = dpt.to_tensor(float("nan"))
        return self.digests.take(step)


CHANGES = {
    "a count that all ranks change": lambda x: x.progress.update(seen=x.progress["seen"] + 1),
    "a list that all ranks extend": lambda x: x.progress["losses"].append(0.0),
    "one element": lambda x: x.progress["counts"].put(7, 1),
    "a new key": lambda x: x.progress.update(best=1),
    "a weight": lambda x: x.model.bias.set_value(np.ones(2, "f4")),
    "the rate": lambda x: x.optimizer.set_lr(0.2),
    "an attribute": lambda x: setattr(x.average, "best", 0.5),
    "a layer in an object": lambda x: x.average.shadow.bias.set_value(np.ones(2, "f4")),
    "a generator": lambda x: x.average.rng.random(),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_on_rank_0_alone_shows_at_the_end_of_its_iteration(case):
    first, survivor = Rank(0), Rank(1)
    for step in range(1, 103):
        survivor.iterate(step)
    for step in range(1, 100):
        digest = first.iterate(step)
    assert survivor.digests.steps_since(digest, 102) == 3
    CHANGES[case](first)
    assert survivor.digests.steps_since(first.iterate(100), 102) is None
