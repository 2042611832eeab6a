import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import dpt
from tests import jobs
from tests.examples import training

PADDLE = json.loads(Path(__file__).with_name("paddle_losses.json").read_text())
BATCH_SIZES = {
    "softmax_momentum": [8, 8, 1, 8, 7, 1, 7],
    "fixed_size_sgd": [6] * 6,
    "decorated_adagrad": [10, 10, 3, 10, 3, 10],
}


@pytest.mark.parametrize("program", training.PROGRAMS)
def test_uncompiled_runs_match_paddle(program):
    losses = [loss for loss, _, _ in program(dpt, lambda step: step)]
    assert_allclose(losses, PADDLE[program.__name__], rtol=1e-5)


@pytest.mark.parametrize("workers", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", jobs.WAYS)
def test_jobs_match_paddle(way, workers):
    ranks = json.loads(jobs.run([training.__file__], workers, way).stdout)
    assert len(ranks) == (workers if way in jobs.LAUNCHED else 1)
    for name, sizes in BATCH_SIZES.items():
        first = ranks[0][name]
        assert_allclose(first["losses"], PADDLE[name], rtol=1e-5, err_msg=name)
        assert len(set(first["weights"])) == len(sizes)
        for rank in ranks:
            assert rank[name]["weights"] == first["weights"]
            assert rank[name]["losses"] == first["losses"]
        for size, text in zip(sizes, first["explained"], strict=True):
            assert text.startswith(f"{workers} worker")
            assert "gather" not in text
            if workers > 1 and size > 1:
                rows = " + ".join(str(len(range(i, size, workers))) for i in range(workers))
                assert text.count(f"rows dealt {rows}\n") == 2, text
