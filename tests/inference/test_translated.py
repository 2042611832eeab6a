"""jit.load: a saved model as a layer."""

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.inference import ModelError
from dpt.static import InputSpec
from tests.inference.models import (
    MODELS,
    BagOfWords,
    Classifier,
    assert_match,
    eager_outputs,
    predictor_of,
)


def reloaded(forward, spec, prefix, **options):
    layer = nn.Layer()
    layer.forward = forward
    dpt.jit.save(layer, prefix, spec)
    return dpt.jit.load(prefix, **options)


@pytest.mark.parametrize("model", MODELS)
def test_it_computes_what_the_layer_did(model, prefix):
    layer = model().eval()
    loaded = reloaded(layer, model.spec, prefix)
    assert loaded.parameters() == []
    for inputs in map(model.inputs, (1, 7)):
        assert_match(eager_outputs(loaded, inputs), eager_outputs(layer, inputs), tolerance=0)


def test_it_works_in_shards_and_can_be_saved_again(prefix):
    layer, inputs = nn.Linear(2, 3), [np.arange(10, dtype="float32").reshape(5, 2)]
    loaded, expected = reloaded(layer, [InputSpec([None, 2])], prefix), eager_outputs(layer, inputs)
    dpt.testing.check_output(loaded, inputs, expected[0], modes=["static", "sharded"], atol=1e-5)
    dpt.jit.save(loaded, prefix, inputs)
    assert_match(predictor_of(prefix).run(inputs), expected)


def test_its_noise_goes_on_as_a_predictors_does(prefix):
    loaded = reloaded(lambda x: x + dpt.rand([2]), [InputSpec([2])], prefix)
    x, predictor = np.zeros(2, "float32"), predictor_of(prefix)
    draws = [loaded(x).numpy() for _ in range(3)]
    assert_match(draws, [predictor.run([x])[0] for _ in range(3)], tolerance=0)
    assert len(np.unique(draws)) == 6


def test_sizes_are_checked_as_they_are_found(prefix):
    spec = [InputSpec([None]), InputSpec([1], "int64")]
    loaded = reloaded(dpt.tile, spec, prefix, memory_limit=2**20)
    assert loaded([1.0, 2.0], [2]).tolist() == [1, 2, 1, 2]
    for inputs in [([1.0], [2**20]), (np.ones(2**19), [0])]:
        with pytest.raises(ModelError, match="over the limit of 1 MiB"):
            loaded(*inputs)
    with pytest.raises(ValueError, match="sizes must be known"):
        dpt.data_parallel(loaded)(np.ones(2), np.array([2]))


def test_bad_calls(prefix):
    loaded = reloaded(Classifier(), Classifier.spec, prefix)
    (x,) = Classifier.inputs(2)
    with pytest.raises(TypeError, match=r"takes the inputs \[.*\], but got 2"):
        loaded(x, x)
    with pytest.raises(ValueError, match=r"must be float32\[.*, 2, 3\], but is float32\[2, 3\]"):
        loaded(x[0])
    with pytest.raises(RuntimeError, match="needs a gradient, but a loaded model gives none"):
        loaded(dpt.to_tensor(x, stop_gradient=False))
    loaded = reloaded(BagOfWords(), BagOfWords.spec, prefix)
    for text in (np.arange(1), [np.ones(3)]):
        with pytest.raises(ValueError, match="must be ragged int64"):
            loaded(text, np.ones((1, 2)))
    with pytest.raises(ValueError, match="sizes must be known"):
        dpt.data_parallel(loaded)(*BagOfWords.inputs(3))
