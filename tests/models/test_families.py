"""Each family against what `transformers` and `timm` give for the same files."""

import json

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import dpt
from dpt.models import from_config, from_pretrained
from tests import jobs
from tests.models import cases
from tests.models.checks import RECORDED, assert_as_recorded, folder_of, losses_of, result_of


@pytest.mark.parametrize("name", cases.TINY)
def test_it_computes_saves_and_trains_as_the_reference(name, tmp_path):
    model, inputs = from_pretrained(folder_of(name, tmp_path / "in")), cases.inputs_of(name)
    assert_as_recorded(result_of(model, inputs), name)

    model.save_pretrained(tmp_path / "out")
    before, after = (dpt.load(tmp_path / x / "model.safetensors") for x in ("in", "out"))
    assert after.keys() == before.keys()
    assert all(np.array_equal(after[key], before[key]) for key in before)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config.items() >= RECORDED[name]["config"].items()

    if name != "timm":  # its last batch norms see three values, which magnifies any rounding
        assert losses_of(model, inputs)[0] == pytest.approx(RECORDED[name]["losses"], abs=2e-6)


WORKERS = """
import sys, pathlib, pytest, dpt
from tests.models import cases, checks

for folder in pathlib.Path(sys.argv[1]).iterdir():
    model, name = dpt.models.from_pretrained(folder), folder.name
    losses, step = checks.losses_of(model, cases.inputs_of(name), dpt.data_parallel)
    assert losses == pytest.approx(checks.RECORDED[name]["losses"], abs=2e-6), name
    assert "gather" not in step.explain(), name
"""


@pytest.mark.slow
def test_two_workers_train_each_family_with_no_gather(tmp_path):
    for name in ("roberta-text", "gpt2", "llama", "resnet-basic", "vit"):
        folder_of(name, tmp_path / "models" / name)
    (tmp_path / "train.py").write_text(WORKERS)
    jobs.run(["train.py", "models"], 2, cwd=tmp_path)


@pytest.mark.parametrize("name", ["roberta-text", "gpt2-text", "llama", "vit"])
def test_it_exports_with_a_free_batch_and_length(name, tmp_path):
    model, inputs = from_pretrained(folder_of(name, tmp_path)), cases.inputs_of(name)
    free = [-1, 3, 32, 32] if cases.is_of_images(name) else [-1, -1]
    specs = [dpt.static.InputSpec(free, x.dtype, key) for key, x in inputs.items()]
    dpt.onnx.export(model, tmp_path / "exported", specs)
    (result,) = onnxruntime.InferenceSession(tmp_path / "exported.onnx").run(None, inputs)
    assert_as_recorded(dpt.to_tensor(result), name)


def test_loading_draws_nothing_but_a_new_head(tmp_path):
    expected = dpt.rand([2]).tolist()
    dpt.seed(0)
    model = from_pretrained(folder_of("bert-masks", tmp_path))
    assert dpt.rand([2]).tolist() == expected and not model.training


@pytest.mark.parametrize(
    ("name", "options", "new"),
    [
        ("bert", {"num_labels": 4}, {"classifier"}),
        ("bert-masks", {"num_labels": 4}, {"classifier", "pooler"}),
        ("bert-text", {"num_labels": 4}, {"classifier"}),
        ("bert-text", {"num_labels": 3}, set()),
        ("bert-text", {"num_labels": 3, "task": "token-classification"}, {"classifier"}),
        ("bert-tokens", {"task": "question-answering"}, {"spans"}),
        ("bert-masks", {"task": "feature-extraction"}, set()),
        ("roberta-masks", {"num_labels": 1}, {"classifier", "pre_classifier"}),
        ("distilbert-text", {"id2label": {0: "no", 1: "yes"}}, {"classifier"}),
        ("llama3", {"num_labels": 2}, {"classifier"}),
        ("resnet", {"num_labels": 5}, {"classifier"}),
        ("vit-features", {"num_labels": 5}, {"classifier"}),
    ],
)
def test_only_a_new_head_is_random(name, options, new, tmp_path):
    first, second = (from_pretrained(folder_of(name, tmp_path), **options) for _ in range(2))
    pairs = zip(first.named_parameters(), second.parameters(), strict=True)
    assert {path.split(".")[0] for (path, x), y in pairs if not np.array_equal(x, y)} == new

    first.save_pretrained(tmp_path / "tuned")
    again, inputs = from_pretrained(tmp_path / "tuned"), cases.inputs_of(name)
    assert np.array_equal(result_of(again, inputs), result_of(first, inputs))
    assert again.config.get("id2label") == first.config.get("id2label")
    assert len(again.config.get("label2id", ())) == len(first.config.get("id2label", ()))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_of_16_bits_with_old_keys_load(dtype, tmp_path):
    arrays = cases.weights_of(RECORDED["bert-masks"]["shapes"])
    arrays = {key: x.astype(dtype) for key, x in arrays.items()}
    wide = {key: x.astype("float32") for key, x in arrays.items()}
    expected = from_pretrained(cases.write(tmp_path, RECORDED["bert-masks"]["config"], wide))
    (tmp_path / "model.safetensors").unlink()

    # Some files have a tied weight under its other name only.
    arrays["cls.predictions.decoder.weight"] = arrays.pop("bert.embeddings.word_embeddings.weight")
    arrays["bert.embeddings.LayerNorm.gamma"] = arrays.pop("bert.embeddings.LayerNorm.weight")
    files = {key: f"model-{number % 3}.safetensors" for number, key in enumerate(arrays)}
    for file in set(files.values()):
        own = {key: x for key, x in arrays.items() if files[key] == file}
        safetensors.numpy.save_file(own, tmp_path / file)
    (index := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )

    inputs = cases.inputs_of("bert")
    assert np.array_equal(from_pretrained(tmp_path)(**inputs), expected(**inputs))
    loaded = dpt.load(index, return_numpy=True)
    assert loaded.keys() == arrays.keys() and all((loaded[x] == arrays[x]).all() for x in arrays)


def test_older_configs_give_rotary_options_other_names(tmp_path):
    scaling = {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 100}
    folder = folder_of("llama-features", tmp_path, rope_parameters=None, **scaling)
    assert_as_recorded(from_pretrained(folder)(**cases.inputs_of("llama")), "llama-features")


@pytest.mark.parametrize(("name", "heads"), [("gpt2", "n_head"), ("distilbert-text", "n_heads")])
def test_an_alias_overrides_its_option_and_an_argument_overrides_both(name, heads, tmp_path):
    inputs = cases.inputs_of(name)
    folder_of(name, tmp_path, **{heads: 1, "num_attention_heads": 2})
    assert_as_recorded(from_pretrained(tmp_path)(**inputs), name)
    folder_of(name, tmp_path, num_attention_heads=1)
    for option in (heads, "num_attention_heads"):
        assert_as_recorded(from_pretrained(tmp_path, **{option: 2})(**inputs), name)


@pytest.mark.parametrize("option", ["max_position_embeddings", "original_max_position_embeddings"])
def test_llama_3_may_give_its_first_length_outside_the_rotary_options(option, tmp_path):
    rope = dict(cases.LLAMA3)
    length = {option: rope.pop("original_max_position_embeddings")}
    folder = folder_of("llama3", tmp_path, rope_parameters=rope, **length)
    assert_as_recorded(from_pretrained(folder)(**cases.inputs_of("llama")), "llama3")


def test_a_tokenizer_goes_with_the_model(tmp_path):
    (folder_of("bert", tmp_path / "in") / "tokenizer.json").write_text("{}")
    from_pretrained(tmp_path / "in").save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"


def test_a_config_gives_random_weights_of_the_usual_spread():
    model = from_config({"model_type": "gpt2", "vocab_size": 99}, n_layer=2, n_embd=96)
    block = model.base.blocks[0]
    assert model.training and model.task == "text-generation"
    assert block.mlp.up.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert block.mlp.down.weight.std().item() == pytest.approx(0.01, rel=0.05)
    assert (block.mlp_norm.weight == 1).all() and not block.mlp.up.bias.any()


def test_sinusoidal_positions_are_only_how_a_distilbert_starts(tmp_path):
    name = "distilbert-text"
    folder = folder_of(name, tmp_path, sinusoidal_pos_embds=True)
    assert_as_recorded(from_pretrained(folder)(**cases.inputs_of(name)), name)
    waves = [wave(angle) for angle in (3, 0.3, 0.03, 0.003) for wave in (np.sin, np.cos)]
    assert from_config(folder).base.positions.weight[3].tolist() == pytest.approx(waves)


@pytest.mark.hub
@pytest.mark.parametrize("name", cases.PUBLIC)
def test_public_models_give_the_reference_results(name, tmp_path):
    model, inputs = from_pretrained(name), cases.inputs_of(name, 224)
    assert_as_recorded(result := model(**inputs), name, 1e-4)
    model.save_pretrained(tmp_path)
    assert np.array_equal(from_pretrained(tmp_path)(**inputs), result)
