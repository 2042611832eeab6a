"""`generate` against the tokens that `transformers` gives, and against the model's own logits."""

import copy
import json

import numpy as np
import pytest

import dpt
from dpt.models import ModelError, add_lora, from_pretrained, generation, merge_lora
from dpt.runtime import alone
from tests import jobs
from tests.models import cases
from tests.models.checks import RECORDED, folder_of

ENDLESS = {"eos_token_id": None}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return from_pretrained(folder_of("gpt2-untied", tmp_path_factory.mktemp("gpt2")))


def padded(prompts, side, filler=10):
    width = max(map(len, prompts))
    margins = [(width - len(x), 0)[:: 1 if side == "left" else -1] for x in prompts]
    mask = np.array([np.pad([1] * len(x), pair) for x, pair in zip(prompts, margins, strict=True)])
    ids = np.full(mask.shape, filler)
    ids[mask == 1] = np.concatenate(prompts)
    return ids, mask


def assert_writes_as_recorded(model, name):
    for case, options in cases.GREEDY.items():
        rows = RECORDED[f"{name} writing"][case]
        for side in ("left", "right"):
            ids, mask = padded(cases.prompts_of(name), side)
            expected = np.hstack([ids, padded(rows, "right", filler=1)[0]])
            found = model.generate(ids, mask, pad_token_id=1, **options)
            np.testing.assert_array_equal(found, expected, f"{case}, padded on the {side}")


def without_cache(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(model([text])[0, -1].argmax()))
    return [text]


@pytest.mark.parametrize("name", cases.TINY_WRITERS)
def test_each_row_of_a_batch_gets_what_transformers_gives_it_alone(name, tmp_path):
    assert_writes_as_recorded(from_pretrained(folder_of(name, tmp_path)), name)


@pytest.mark.hub
@pytest.mark.parametrize("name", cases.PUBLIC_WRITERS)
def test_public_models_write_as_in_transformers(name):
    model = from_pretrained(name)
    assert_writes_as_recorded(model, name)
    prompt, expected = cases.prompts_of(name)[0], RECORDED[f"{name} writing"]["defaults"][0]
    assert model.generate([prompt]).tolist() == [prompt + expected]


def test_a_text_that_outgrows_its_cache_moves_to_a_larger(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_SPARE_SLOTS", 0)
    model, prompt = from_pretrained(folder_of("llama3", tmp_path)), cases.prompts_of("llama3")[-1]
    expected = prompt + RECORDED["llama3 writing"]["penalized"][-1]
    assert model.generate([prompt], **cases.GREEDY["penalized"]).tolist() == [expected]


@pytest.mark.parametrize("case", range(len(cases.SAMPLING)))
def test_draws_have_the_chances_of_transformers(gpt2, case):
    ids, options = np.tile(cases.prompts_of("gpt2")[0], (100, 1)), cases.SAMPLING[case]
    drawn = [gpt2.generate(ids, do_sample=True, max_new_tokens=1, **options) for _ in range(20)]
    counts = np.bincount(np.concatenate(drawn)[:, -1], minlength=11)
    expected = 2000 * np.array(RECORDED["gpt2-untied writing"]["chances"][case])
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_draws_follow_the_seed(gpt2):
    texts = []
    for seed in (1, 2, 1):
        dpt.seed(seed)
        texts.append(gpt2.generate([[3, 4]], do_sample=True, **ENDLESS).tolist())
    assert texts[0] == texts[2] != texts[1]


def test_two_programs_serve_all_lengths_options_and_weights(tmp_path, monkeypatch):
    model, compiled, compile_step = (
        from_pretrained(folder_of("llama3", tmp_path)),
        [],
        alone.compile_step,
    )
    monkeypatch.setattr(alone, "compile_step", lambda *x: compiled.append(x) or compile_step(*x))
    key = model.base.blocks[0].attention.key.weight
    saved = key.numpy()
    key.set_value(saved * np.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        model.generate([[3] * 200])
    key.set_value(saved)
    for length in (1, 2, 32, 33, 70):
        prompt = cases.prompts_of("llama3")[-1][:length]
        found = model.train().generate([prompt], max_new_tokens=3, **ENDLESS)
        assert found.tolist() == without_cache(model.eval(), prompt, 3)
        model.generate([prompt], do_sample=True, top_k=length, temperature=length / 10)
    assert len(compiled) == 2


def test_it_follows_adapters_and_casts_with_dropout_off(tmp_path):
    model = from_pretrained(folder_of("gpt2-untied", tmp_path), resid_pdrop=0.9, attn_pdrop=0.9)

    def checked_text(model):
        expected = without_cache(model.eval(), [5], 8)
        model.train().base.dropout.eval()
        assert model.generate([[5]], max_new_tokens=8, **ENDLESS).tolist() == expected
        assert model.training and not model.base.dropout.training
        return expected

    plain, twin = checked_text(model), copy.deepcopy(model)
    for weight in add_lora(model, 2, dropout=0.5).parameters():
        if weight.trainable:
            weight.set_value(dpt.randn(weight.shape))
    assert checked_text(model) == checked_text(merge_lora(model)) != plain
    assert checked_text(twin.astype("float64")) == plain


def test_defaults_come_from_the_generation_config_and_are_saved_again(tmp_path):
    folder, prompt = folder_of("gpt2-untied", tmp_path / "in"), cases.prompts_of("gpt2")[0]
    defaults = {"repetition_penalty": 3.0, "max_length": len(prompt) + 12, "num_beams": 1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    from_pretrained(folder).save_pretrained(tmp_path / "out")
    model, recorded = from_pretrained(tmp_path / "out"), RECORDED["gpt2-untied writing"]
    assert model.generate([prompt]).tolist() == [prompt + recorded["penalized"][0]]
    found = model.generate(
        [[10, *prompt]], pad_token_id=10, repetition_penalty=None, max_new_tokens=5
    )
    assert found.tolist() == [[10, *prompt, *recorded["plain"][0][:5]]]
    model.generation_config["num_beams"] = 4
    with pytest.raises(ModelError, match="sets num_beams"):
        model.generate([prompt])


def test_nothing_to_add(gpt2):
    assert gpt2.generate([[3, 4]], max_new_tokens=0).tolist() == [[3, 4]]
    assert gpt2.generate(np.zeros((0, 2), int)).shape == [0, 2]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([3, 4], {}, r"must be \[batch, length\]"),
        ([[3.0]], {}, "must be integers"),
        ([[3, 11]], {}, "11"),
        ([[3], [4]], {"attention_mask": [[1], [0]]}, "Row 1 of input_ids has no token"),
        ([[3, 4]], {"attention_mask": [[1]]}, "attention_mask has shape"),
        ([[3, 4]], {"max_new_tokens": 40}, "do not fit this model's 40 positions"),
        ([[3, 4]], {"max_length": 2}, "max_length is 2"),
        ([[3]], {"num_beams": 2}, "no option 'num_beams'"),
        ([[3]], {"do_sample": True, "temperature": 0}, "temperature must be a positive number"),
        ([[3]], {"do_sample": True, "top_p": 2}, "top_p must be a number from 0 to 1"),
        ([[3]], {"eos_token_id": "</s>"}, "eos_token_id must be a token's id"),
    ],
)
def test_bad_input_is_named(gpt2, ids, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        gpt2.generate(ids, **options)


def test_other_mistakes_are_named(gpt2, tmp_path):
    with pytest.warns(UserWarning, match="top_p has no effect without do_sample"):
        gpt2.generate([[3]], top_p=0.5)
    with pytest.raises(TypeError, match="not for text-classification"):
        from_pretrained(folder_of("gpt2-text", tmp_path)).generate([[3]])


BETWEEN_STEPS = """
import numpy as np, dpt
from dpt.nn import functional as F

model = dpt.models.from_pretrained("model", resid_pdrop=0.01).train()
optimizer = dpt.optimizer.Adam(0.03, parameters=model.parameters())
texts = (np.arange(3, 6)[:, None] + np.arange(6)) % 11


@dpt.data_parallel
def step(ids):
    loss = F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss


assert model.generate([[3]], max_new_tokens=5).tolist() != texts[:1].tolist()
for i in range(30):
    step(texts)
    if dpt.distributed.get_rank() == 0 and i % 10 == 0:
        print(model.generate([[3]], max_new_tokens=5, do_sample=True).tolist())
assert model.generate([[3]], max_new_tokens=5).tolist() == texts[:1].tolist()
"""


@pytest.mark.parametrize("way", ["shm", pytest.param("cpu_num", marks=pytest.mark.slow)])
def test_one_rank_or_all_may_generate_between_steps(way, tmp_path):
    folder_of("gpt2-untied", tmp_path / "model")
    (tmp_path / "train.py").write_text(BETWEEN_STEPS)
    jobs.run(["train.py"], 2, way, cwd=tmp_path)


@pytest.mark.slow
def test_drawing_on_rank_0_between_steps_passes_the_check(tmp_path):
    folder_of("gpt2-untied", tmp_path / "model")
    (tmp_path / "train.py").write_text(BETWEEN_STEPS)
    assert "PASSED" in jobs.run(["--check", "train.py"], 2, cwd=tmp_path).stdout
