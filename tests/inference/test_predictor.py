"""jit.save, and the predictor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.inference import Config, ModelError, create_predictor
from dpt.static import InputSpec
from tests import jobs
from tests.inference.models import (
    MODELS,
    Attention,
    BagOfWords,
    Classifier,
    assert_match,
    eager_outputs,
    predictor_of,
)


def saved(model, prefix):
    layer = model()
    dpt.jit.save(layer, prefix, model.spec)
    return layer, predictor_of(prefix)


@pytest.mark.parametrize("model", MODELS)
def test_predictions_match_the_layer_at_any_size(model, prefix):
    layer, predictor = saved(model, prefix)
    sizes = (1, 7, 64, 7, 1)
    results = [predictor.run(model.inputs(rows)) for rows in sizes]
    for rows, outputs in zip(sizes, results, strict=True):
        assert_match(outputs, eager_outputs(layer, model.inputs(rows)))
    assert len(predictor._plans) == 3
    assert all("fused" in repr(x.plan.program) for x in predictor._plans.values())


def test_saving_leaves_the_layer_as_it_was(prefix):
    layer = Classifier()
    layer.hidden.eval()
    before = {name: x.numpy() for name, x in layer.state_dict().items()}
    dpt.jit.save(layer, prefix, Classifier.spec)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        dpt.jit.save(layer, prefix, [InputSpec([None, 7])])
    assert [x.training for x in (layer, layer.hidden, layer.dropout)] == [True, False, True]
    np.testing.assert_equal({name: x.numpy() for name, x in layer.state_dict().items()}, before)
    assert dpt.in_dynamic_mode()


def test_examples_and_python_values_as_specs(prefix):
    class Scale(nn.Layer):
        def forward(self, pair, factor):
            dpt.assign(pair[0] * factor, pair[0])
            return pair[0] + pair[1], pair[1]

    x = np.ones((2, 3), "float32")
    dpt.jit.save(Scale(), prefix, [(dpt.to_tensor(x), x), 3])
    predictor = predictor_of(prefix)
    assert predictor.get_input_names() == ["pair_0", "pair_1"]
    assert predictor.get_output_names() == ["output_0", "output_1"]
    assert_match(predictor.run({"pair_1": x, "pair_0": 2 * x}), [7 * x, x])


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"test_predictor.py:\d+: Python needs the elements"),
        (lambda x: nn.Linear(2, 2)(x), "A parameter is created here"),
        (lambda x: (x, "text"), "must return tensors, but output_1 is str"),
    ],
)
def test_a_layer_that_cannot_be_saved(forward, message, prefix):
    layer = nn.Layer()
    layer.forward = forward
    with pytest.raises((ModelError, TypeError), match=message):
        dpt.jit.save(layer, prefix, [InputSpec([None, 2])])
    with pytest.raises(TypeError, match="input_spec must be a list"):
        dpt.jit.save(layer, prefix)


@pytest.mark.parametrize("spec", [[(1, 4)], [[None, 4]]])
def test_a_shape_is_not_a_spec(spec, prefix):
    with pytest.raises(TypeError, match=r"such as \[dpt.static.InputSpec"):
        dpt.jit.save(nn.ReLU(), prefix, spec)


def test_handles(prefix):
    layer, _ = saved(Classifier, prefix)
    config = Config(f"{prefix}.program.json", f"{prefix}.weights.safetensors")
    config.set_cpu_math_library_num_threads(1)
    predictor = create_predictor(config)
    assert predictor.get_input_names() == ["image"]
    assert predictor.get_output_names() == ["probabilities", "label"]
    image, label = predictor.get_input_handle("image"), predictor.get_output_handle("label")
    assert (image.shape(), label.shape(), label.type()) == ([-1, 2, 3], [-1], np.int64)
    with pytest.raises(RuntimeError, match="Call run"):
        label.copy_to_cpu()
    with pytest.raises(ValueError, match=r"takes the inputs \['image'\], but got \[\]"):
        predictor.run()
    for rows, flat in [(5, False), (2, True)]:
        (x,) = Classifier.inputs(rows)
        expected = eager_outputs(layer, [x])
        image.reshape([rows, 2, 3])
        image.copy_from_cpu(x.reshape(-1) if flat else x)
        x[...] = 0
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        assert_match([handle.copy_to_cpu() for handle in handles], expected)
        assert label.shape() == [rows]
    assert predictor.clone().get_input_handle("image").shape() == [-1, 2, 3]
    with pytest.raises(ValueError, match=r"cannot become \[2, 6\]"):
        image.reshape([2, 6])
    with pytest.raises(ValueError, match=r"no output named 'x'; it has \['probabilities'"):
        predictor.get_output_handle("x")


def test_inputs_are_checked_even_after_good_ones(prefix):
    layer = nn.Embedding(5, 2)
    dpt.jit.save(layer, prefix, [InputSpec([None], "int32")])
    predictor = predictor_of(prefix)
    for ids in ([4, 0], np.array([4, 0]), np.int32([0, 4])[::-1], dpt.to_tensor([4, 0])):
        assert_match(predictor.run([ids]), [layer.weight.numpy()[[4, 0]]])
    for inputs, message in [
        ([np.array([2**32, 0])], "cannot hold 4294967296"),
        ([np.int32([5, 0])], "Id 5 is outside"),
        ([np.array([1.5, 0])], "was declared int32, but was fed float64"),
        ([np.int32([[4, 0]])], r"declared with shape \[-1\]"),
        ([np.int32([4, 0])] * 2, "but got 2"),
        (np.int32([4, 0]), "takes a list or a dict"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            predictor.run(inputs)


def test_a_run_over_the_memory_limit_is_refused(prefix):
    layer, _ = saved(Classifier, prefix)
    config = Config(prefix)
    config.set_memory_limit(2**20)
    predictor = create_predictor(config)
    with pytest.raises(ModelError, match="over the limit of 1 MiB"):
        predictor.run(Classifier.inputs(50_000))
    assert_match(predictor.run(Classifier.inputs(9)), eager_outputs(layer, Classifier.inputs(9)))


def test_threads_share_predictors_and_handles(tmp_path):
    cases = []
    for model in MODELS:
        layer, predictor = saved(model, tmp_path / model.__name__)
        for rows in (3, 200):
            cases.append((predictor, model.inputs(rows), eager_outputs(layer, model.inputs(rows))))

    def serve(predictor, inputs, expected):
        for _ in range(20):
            for name, x in zip(predictor.get_input_names(), inputs, strict=True):
                predictor.get_input_handle(name).copy_from_cpu(x)
            predictor.run()
            first = predictor.get_output_handle(predictor.get_output_names()[0])
            assert_match([first.copy_to_cpu()], expected[:1])

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(serve, *zip(*cases, strict=True)))


SERVER = """
import sys, numpy as np, psutil, dpt, collectives.world
if dpt.distributed.get_rank() == dpt.distributed.get_world_size() - 1:
    predictor = dpt.inference.create_predictor(dpt.inference.Config(sys.argv[1]))
    np.save(sys.argv[1], predictor.run([np.arange(10).reshape(5, 2)])[0])
    assert not psutil.Process().children()
    assert collectives.world._connect.cache_info().currsize == 0
"""


@pytest.mark.parametrize("way", ["shm", "cpu_num"])
def test_a_fresh_process_predicts_alone(way, prefix, tmp_path):
    layer, _ = saved(Attention, prefix)
    (script := tmp_path / "server.py").write_text(SERVER)
    jobs.run([script, prefix], workers=2, way=way)
    expected = eager_outputs(layer, [np.arange(10).reshape(5, 2)])
    assert_match([np.load(f"{prefix}.npy")], expected[:1])


def test_ragged_lengths_need_no_new_plan(prefix):
    layer, predictor = saved(BagOfWords, prefix)
    for length in (0, 1, 300):
        inputs = [[np.arange(length) % 11], np.ones((1, 2), "float32")]
        assert_match(predictor.run(inputs), eager_outputs(layer, inputs))
    assert len(predictor._plans) == 1
    with pytest.raises(ValueError, match=r"but got 3.*one input's whole batch"):
        predictor.run([np.arange(2)] * 3)


def test_a_config_names_the_two_files(prefix):
    config = Config(prefix)
    assert config.prog_file() == f"{prefix}.program.json"
    assert config.params_file() == f"{prefix}.weights.safetensors"


def test_an_input_spec_is_made_from_an_example():
    example = np.ones((2, 3), "int32")
    for spec in (
        InputSpec.from_numpy(example, "x"),
        InputSpec.from_tensor(dpt.to_tensor(example), "x"),
    ):
        assert (spec.shape, spec.dtype, spec.name) == ((2, 3), "int32", "x")
