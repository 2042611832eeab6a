import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import dpt
from tests import jobs

WAYS = {"plain": (1, "cpu_num"), "helped": (2, "cpu_num"), "launched": (2, "shm")}
SENTENCES = [[5, 0], [1], [0, 7, 9], [3, 1, 4]]


def served(folder):
    predictor = dpt.inference.create_predictor(dpt.inference.Config(folder / "sentences"))
    return predictor.run([SENTENCES])[0]


@pytest.mark.slow
def test_four_jobs_learn_the_same_in_each_way(tmp_path):
    """One test, so that parallel test runs start the jobs only once."""
    script = Path(__file__).with_name("everyday.py")
    runs = {way: jobs.run([script, tmp_path / way], *how) for way, how in WAYS.items()}
    learned = {way: json.loads(run.stdout) for way, run in runs.items()}

    regression, _, tuned, gan = learned["plain"].values()
    assert regression["epochs"] < 99
    assert regression["restored"] == regression["best"] < min(0.1, regression["last"])
    scores = served(tmp_path / "plain")
    assert scores.argmax(1).tolist() == [0, 1, 0, 1]
    assert_allclose(dpt.jit.load(tmp_path / "plain/sentences")(SENTENCES), scores, atol=1e-5)
    assert tuned["loss"] < 0.2
    assert tuned["body.0.weight"] == tuned["body.0.bias"] == 0 < tuned["body.2.weight"]
    assert gan == pytest.approx({"x": 2, "y": -1}, abs=0.3)

    for way, run in runs.items():
        assert "Warning" not in run.stderr
        assert_allclose(served(tmp_path / way), scores, rtol=1e-4, atol=1e-4)
        for job, figures in learned[way].items():
            assert figures == pytest.approx(learned["plain"][job], rel=1e-3), (way, job)
