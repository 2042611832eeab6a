import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dpt
from dpt import nn
from dpt.nn import functional as F

ONES = np.ones((8, 64), "float32")


@pytest.fixture(autouse=True)
def three_workers(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")


def both_ways(function, calls):
    """The results of the calls, which must be the same eagerly and as steps."""
    results = []
    for way in (function, dpt.data_parallel(function)):
        dpt.seed(1)
        results.append(np.array([way(*call).numpy() for call in calls]))
    assert_array_equal(*results)
    return results[0]


def test_the_mask_is_that_of_one_worker():
    layer = nn.Dropout()
    first, second = both_ways(lambda x: layer(x), [(ONES,), (ONES,)])
    assert set(first.flat) == {0, 2}
    assert len(np.unique([*first, *second], axis=0)) == 16


def test_p_may_be_a_traced_float():
    calls = [(ONES, p) for p in (0.0, 1.0, 0.2)]
    none, everything, fifth = both_ways(lambda x, p: F.dropout(x, p), calls)
    assert (set(none.flat), set(everything.flat), set(fifth.flat)) == ({1}, {0}, {0, 1.25})
    assert 0.14 < (fifth == 0).mean() < 0.26


@pytest.mark.parametrize("axis", [0, 1])
def test_the_mask_varies_only_along_the_axis(axis):
    (y,) = both_ways(lambda x: F.dropout(x, axis=axis), [(ONES,)])
    assert set(y.mean(1 - axis)) == {0, 2}


def test_ragged_input():
    def pooled(x):
        return F.sequence_pool(F.dropout(x), "sum")

    calls = [([ONES[:n] for n in lengths],) for lengths in ([1, 0, 8, 3], [2, 5, 1, 1])]
    assert set(both_ways(pooled, calls)[0, 0]) == {0, 2}


@pytest.mark.parametrize("p", [0.5, 1])
def test_the_gradient_uses_the_same_mask(p):
    x = dpt.to_tensor(ONES, stop_gradient=False)
    y = F.dropout(x, p)
    y.sum().backward()
    assert_array_equal(x.grad.numpy(), y.numpy())


def test_masks_are_drawn_in_shards():
    step = dpt.data_parallel(lambda x: F.dropout(x).sum())
    step(ONES)
    assert "reduce" in step.explain()
    assert "gather" not in step.explain()


@pytest.mark.parametrize(
    ("mode", "kept", "inferred"), [("upscale_in_train", 4, 1), ("downscale_in_infer", 1, 0.25)]
)
def test_inference_by_eval_and_by_clone(mode, kept, inferred):
    layer = nn.Dropout(0.75, mode=mode)
    eager = layer(ONES).numpy()
    assert set(eager.flat) == {0, kept}
    assert set(layer.eval()(ONES).numpy().flat) == {inferred}

    dpt.seed(0)
    dpt.enable_static()
    y = layer.train()(dpt.static.data("x", [-1, 64]))
    main = dpt.static.default_main_program()
    test, training = (
        dpt.static.Executor().run(dpt.static.CompiledProgram(program), {"x": ONES}, [y])[0]
        for program in (main.clone(for_test=True), main.clone())
    )
    assert set(test.flat) == {inferred}
    assert_array_equal(training, eager)


@pytest.mark.parametrize("decorate", [lambda step: step, dpt.data_parallel])
def test_p_outside_its_range(decorate):
    with pytest.raises(ValueError, match=r"between 0 and 1, but is 1\.5"):
        decorate(lambda x, p: F.dropout(x, p))(ONES, 1.5)
