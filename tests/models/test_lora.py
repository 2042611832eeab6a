"""LoRA against adapters that `peft` saved, and against the same sums in NumPy."""

import copy
import json

import numpy as np
import pytest

import dpt
from dpt import nn
from dpt.models import ModelError, add_lora, from_pretrained, load_lora, merge_lora, save_lora
from tests import jobs
from tests.models import cases
from tests.models.checks import RECORDED, assert_as_recorded, folder_of, losses_of

FILES = ("adapter_config.json", "adapter_model.safetensors")


def adapter_folder(name, folder, **options):
    recorded = RECORDED[f"{name} lora"]
    arrays = cases.weights_of(recorded["shapes"])
    return cases.write(folder, recorded["config"] | options, arrays, FILES)


@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_adapters_of_peft_load_save_and_merge(name, tmp_path):
    inputs, given = cases.inputs_of(name), adapter_folder(name, tmp_path / "given")
    model = load_lora(from_pretrained(folder_of(name, tmp_path)), given)
    assert_as_recorded(model(**inputs), f"{name} lora")

    save_lora(model, tmp_path / "saved")
    before, after = (dpt.load(folder / FILES[1]) for folder in (given, tmp_path / "saved"))
    assert after.keys() == before.keys()
    assert all(np.array_equal(after[key], before[key]) for key in before)
    config = json.loads((tmp_path / "saved" / FILES[0]).read_text())
    assert config["fan_in_fan_out"] == RECORDED[f"{name} lora"]["config"]["fan_in_fan_out"]
    again = load_lora(from_pretrained(tmp_path), tmp_path / "saved")
    assert_as_recorded(again(**inputs), f"{name} lora")

    model.save_pretrained(tmp_path / "merged")
    assert_as_recorded(from_pretrained(tmp_path / "merged")(**inputs), f"{name} lora")
    assert_as_recorded(merge_lora(model)(**inputs), f"{name} lora")
    assert model.state_dict().keys() == from_pretrained(tmp_path).state_dict().keys()


def test_only_adapters_and_a_new_head_train_and_are_saved(tmp_path):
    def start():
        return from_pretrained(folder_of("bert-masks", tmp_path), num_labels=2)

    model, inputs = start(), cases.inputs_of("bert")
    expected, before = model(**inputs), copy.deepcopy(model.state_dict())
    add_lora(model, rank=2, targets=["self.query", "mlp.down"])
    assert np.array_equal(model(**inputs), expected)

    losses_of(model, inputs)
    changed = {key for key, x in before.items() if not np.array_equal(model.state_dict()[key], x)}
    assert changed == {f"{x}.{y}" for x in ("pooler", "classifier") for y in ("weight", "bias")}
    assert sum(".lora.up" in key and bool(x.any()) for key, x in model.state_dict().items()) == 4
    save_lora(model, tmp_path / "lora")
    assert np.array_equal(load_lora(start(), tmp_path / "lora")(**inputs), model.eval()(**inputs))


def test_any_layer_takes_adapters_and_a_copy_has_its_own():
    shared, x = nn.Linear(3, 3), np.float32([[1, 2, 3]])
    model = add_lora(nn.Sequential(shared, shared), rank=2, alpha=6)
    shared.lora.up.set_value(dpt.randn([2, 3]))
    weight = shared.weight.numpy() + 3 * shared.lora.down.numpy() @ shared.lora.up.numpy()
    merged = merge_lora(copy.deepcopy(model))
    for layer in (model, merged):
        np.testing.assert_allclose(layer(x), x @ weight @ weight, rtol=1e-4)
    assert (len(model.parameters()), len(merged.parameters())) == (4, 2)


def test_an_adapter_is_not_merged_into_a_weight_that_another_layer_uses():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="'1' shares its weight"):
        merge_lora(add_lora(model, targets=["1"]))
    with pytest.raises(TypeError, match="by position"):
        model[1](input=dpt.ones([1, 3]))


FROZEN = """
import numpy as np, dpt
from dpt import nn

model = dpt.models.add_lora(nn.Sequential(nn.Linear(500, 500)), rank=1)
optimizer = dpt.optimizer.Adam(parameters=model.parameters())

@dpt.data_parallel
def step(x):
    model(x).sum().backward()
    optimizer.step()

step(np.ones((4, 500), "float32"))
assert model[0].weight.grad is None and model[0].lora.up.any()
dpt.save(optimizer.state_dict(), "optimizer")
step.explain()
"""


def test_frozen_weights_get_no_gradient_state_or_traffic(tmp_path):
    (tmp_path / "train.py").write_text(FROZEN)
    output = jobs.run(["train.py"], 2, cwd=tmp_path).stdout
    assert (tmp_path / "optimizer").stat().st_size < 20_000
    assert "1 collective a step" in output and "all_reduce: 4,000 bytes" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"query": 4}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 3}, r"has shape \[2, 8\]"),
    ],
)
def test_adapters_that_do_not_fit_change_nothing(options, message, tmp_path):
    model = from_pretrained(folder_of("bert-text", tmp_path))
    keys = list(model.state_dict())
    with pytest.raises(ModelError, match=message):
        load_lora(model, adapter_folder("bert-text", tmp_path, **options))
    assert list(model.state_dict()) == keys and all(x.trainable for x in model.parameters())


def test_mistakes_are_named(tmp_path):
    model = from_pretrained(folder_of("llama", tmp_path))
    with pytest.raises(ModelError, match="no place for"):
        load_lora(model, adapter_folder("gpt2", tmp_path))
    with pytest.raises(ValueError, match=r"ends in 'proj'.*'q_proj'"):
        add_lora(model, targets=["q_proj", "proj"])
    with pytest.raises(ValueError, match="positive rank"):
        add_lora(model, rank=0)
    with pytest.raises(ValueError, match="no adapters"):
        save_lora(model, tmp_path)
    with pytest.raises(ValueError, match="adapters already"):
        add_lora(add_lora(model))
