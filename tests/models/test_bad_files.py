"""A model is data: what is wrong with its files is named, and nothing is run or followed."""

import copy
import json
import pickle
import random
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import dpt
from dpt.models import ModelError, from_config, from_pretrained
from tests import jobs
from tests.models import cases
from tests.models.checks import RECORDED, folder_of, result_of

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"model_type": "t5"}, "model_type is 't5'"),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, "no head for .*MultipleChoice"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map .* never runs"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "quick_gelu"}, "hidden_act is 'quick_gelu'"),
        ("bert", {"num_attention_heads": 3}, "no multiple"),
        ("bert", {"num_hidden_layers": 3}, "lacks the weight 'encoder.layer.2"),
        ("bert", {"num_hidden_layers": 1}, "no place for.*encoder.layer.1"),
        ("bert", {"num_hidden_layers": 10**6}, "from 1 to 1024"),
        ("bert", {"vocab_size": 2**24}, r"has shape \[11, 8\]"),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "lacks the weight 'cls.predictions"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
        ("vit", {"image_size": 2**24, "patch_size": 1, "hidden_size": 2**24}, "patches"),
        ("distilbert-text", {"dim": "8"}, "dim is '8'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"tie_word_embeddings": False}, "lacks the weight 'lm_head.weight'"),
        ("gpt2-untied", {"tie_word_embeddings": True}, "differ .* one weight"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama-features", {"attention_bias": False}, "no place for.*bias"),
    ],
)
def test_a_config_that_dpt_cannot_follow_is_named(name, options, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        from_pretrained(folder_of(name, tmp_path, **options))


def test_wrong_arguments_are_named(tmp_path):
    folder = folder_of("bert", tmp_path)
    with pytest.raises(TypeError, match="no option 'dropout'"):
        from_pretrained(folder, dropout=0)
    with pytest.raises(TypeError, match=r"no option 'dtype'\. Call astype"):
        from_pretrained(folder, dtype="bfloat16")
    with pytest.raises(ValueError, match="needs num_labels"):
        from_pretrained(folder, task="token-classification")
    with pytest.raises(ValueError, match="not one of this family's"):
        from_pretrained(folder, task="text-generation")
    with pytest.raises(NotADirectoryError, match="Give the folder"):
        from_pretrained(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(folder / "absent")
    with pytest.raises(ModelError, match="architecture is 'resnet18d'"):
        from_config({"architecture": "resnet18d"})
    with pytest.raises(ModelError, match="GB of weights, but this host has"):
        from_config({"model_type": "gpt2", "n_embd": 12 * 2**18})
    with pytest.raises(ValueError, match="10 tokens a row, but this model has 9"):
        from_pretrained(folder)(np.zeros((1, 10), "int64"))
    with pytest.raises(ValueError, match="attention_mask has shape"):
        from_pretrained(folder)([[1, 2]], [[1]])


def test_a_new_head_hides_no_damage_to_the_pooler(tmp_path):
    arrays, key = cases.weights_of(RECORDED["bert"]["shapes"]), "pooler.dense.bias"
    bias = arrays.pop(key)
    for damaged, message in (({}, "lacks the weight"), ({key: bias[1:]}, "has shape")):
        cases.write(tmp_path, RECORDED["bert"]["config"], arrays | damaged)
        with pytest.raises(ModelError, match=message):
            from_pretrained(tmp_path, num_labels=2)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_bad_weights_are_named_and_pickles_are_never_read(tmp_path):
    path, trap = folder_of("bert", tmp_path) / "model.safetensors", tmp_path / "sprung"
    whole, arrays = path.read_bytes(), safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({key: x.astype("int8") for key, x in arrays.items()}, path)
    with pytest.raises(ModelError, match="stored as I8"):
        from_pretrained(tmp_path)
    for contents in (whole[:-1], whole[:20], pickle.dumps(Trap(trap))):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
            from_pretrained(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"only pickled weights \(pytorch_model\.bin\)"):
        from_pretrained(tmp_path)
    assert not trap.exists()


def sharded(name, folder):
    (folder_of(name, folder) / "model.safetensors").rename(folder / "shard")
    return {"weight_map": dict.fromkeys(RECORDED[name]["shapes"], "shard")}


def test_no_path_leads_out_of_the_folder(tmp_path):
    index = sharded("bert", folder := tmp_path / "model")
    outside = (folder / "shard").rename(tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    for shard in ("../outside", str(outside), "link"):
        names = dict.fromkeys(index["weight_map"], shard)
        (folder / INDEX).write_text(json.dumps({"weight_map": names}))
        for load, path in ((from_pretrained, folder), (dpt.load, folder / INDEX)):
            with pytest.raises(ValueError, match=r"its (own )?folder"):
                load(path)

    (folder_of("bert", folder) / "tokenizer.json").symlink_to(outside)
    with pytest.warns(RuntimeWarning, match="leads out of its folder"):
        from_pretrained(folder).save_pretrained(tmp_path / "tuned")
    assert {path.name for path in (tmp_path / "tuned").iterdir()} == {
        "config.json",
        "model.safetensors",
    }


def test_a_config_may_have_a_byte_order_mark(tmp_path):
    path = folder_of("bert", tmp_path) / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert from_pretrained(tmp_path).task == "feature-extraction"


def test_with_no_network_the_error_says_so(tmp_path):
    """In the client's offline mode, since it would retry a dead address for half a minute."""
    (tmp_path / "load.py").write_text("import dpt; dpt.models.from_pretrained('some/model')")
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    job = jobs.run(["load.py"], 1, "cpu_num", env, check=False, cwd=tmp_path)
    assert "ConnectionError: There is no folder some/model" in job.stderr


@pytest.mark.parametrize("is_sharded", [False, True])
def test_only_a_download_shows_progress(is_sharded, tmp_path, monkeypatch, capsys):
    hub, tqdm = pytest.importorskip("huggingface_hub"), pytest.importorskip("tqdm")
    settings = {"model_type": "bert", "num_hidden_layers": 1, "hidden_size": 12, "vocab_size": 9}
    from_config(settings).save_pretrained(remote := tmp_path / "remote")
    if is_sharded:
        shard = (remote / "model.safetensors").rename(remote / "shard.safetensors")
        places = dict.fromkeys(safetensors.numpy.load_file(shard), shard.name)
        (remote / INDEX).write_text(json.dumps({"weight_map": places}))
    (cache := tmp_path / "cache").mkdir()

    def snapshot_download(name, revision, allow_patterns, tqdm_class=None):
        found = [remote / file for file in allow_patterns if (remote / file).exists()]
        for path in (tqdm_class or tqdm.tqdm)(found, desc="Fetching"):
            shutil.copy(path, cache)

    config = shutil.copy(remote / "config.json", cache)
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: config)
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    from_pretrained("some/model")
    assert capsys.readouterr().err.count("Fetching: 100%") >= 1 + is_sharded
    (remote / "vocab.txt").write_text("a")
    from_pretrained("some/model")
    assert capsys.readouterr().err == "" and (cache / "vocab.txt").exists()


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**24, 10**30, 0.5, float("nan"), float("inf"), "", "../x"]
ODD_VALUES += [
    '"); exit(1); //',
    "\0",
    [],
    [0],
    [[1]],
    ["x"],
    {},
    {"type": []},
    {"a": {}},
    {"7": "x"},
]


def mutated(tree, chance):
    tree = copy.deepcopy(tree)
    holder, key = tree, chance.choice(sorted(tree))
    while isinstance(holder[key], dict) and holder[key] and chance.random() < 0.7:
        holder, key = holder[key], chance.choice(sorted(holder[key]))
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD_VALUES)
    return tree


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("roberta-text", "gpt2", "resnet", "vit")
        ),
    ],
)
def test_mutated_files_load_whole_or_are_refused_in_little_memory(name, tmp_path):
    chance, refused = random.Random(name), 0
    files = {INDEX: sharded(name, tmp_path), "config.json": RECORDED[name]["config"]}
    stored = cases.weights_of(RECORDED[name]["shapes"])
    for _ in range(60):
        victim = chance.choice([INDEX, "config.json", "config.json", "config.json"])
        for file, tree in (files | {victim: mutated(files[victim], chance)}).items():
            (tmp_path / file).write_text(json.dumps(tree))
        tracemalloc.start()
        try:
            model = from_pretrained(tmp_path)
        except (ValueError, FileNotFoundError) as error:
            assert "config" in str(error) or str(tmp_path) in str(error)
            refused += 1
        else:
            assert all(
                np.array_equal(x.read(), stored[key])
                for key, x in model._export().items()
                if key in stored
            )
            assert np.isfinite(result_of(model, cases.inputs_of(name)).numpy()).all()
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 20e6
    assert 10 < refused < 60
