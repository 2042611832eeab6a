"""The three finetune_ examples, on tiny models with random weights."""

import importlib.util
import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import dpt
from tests import jobs
from tests.models import cases

EXAMPLES = jobs.ROOT / "examples"
spec = importlib.util.spec_from_file_location("tables", EXAMPLES / "tables.py")
spec.loader.exec_module(tables := importlib.util.module_from_spec(spec))

PLAIN = [("a", "x"), ("b", "y"), ("c", "x"), ("d", "y")]


@pytest.mark.parametrize(
    ("contents", "options", "changed"),
    [
        ("a,x\nb,y\nc,x\nd,y", {}, {}),
        ("Satz;Urteil\r\na;x\r\n\r\n;\r\nb;y\r\nc;x\r\nd;y\r\n", {}, {}),
        ("x|a\ry|b\rx|c\ry|d\r", {}, {}),
        ("sep=:\na:x\nb:y\nc:x\nd:y\n", {}, {}),
        (",0,1,\n0,a,x,\n1,b,y,\n2,c,x,\n3,d,y,\n", {}, {}),
        ("Label,user,Text\nx,p,a\ny,p,b\nx,q,c\ny,q,d\n,q,e\nx,q,\n", {}, {}),
        ("k,u,s\nx,p,a\ny,p,b\nx,q,c\ny,q,d\n", {"text": "S", "label": "1"}, {}),
        ("e,x\na,x\nb,y\nc,x\nd,y", {"header": True}, {}),
        ('"a,\n""e""",x\nb, "y"\nc,x\nd,y\n', {}, {"a": 'a,\n"e"'}),
        ('"a\ne"\tx\nb\ty\nc\tx\nd\ty\n', {}, {"a": "a\ne"}),
        ('"a\tx\nb\ty\nc"\tx\nd\ty\n', {}, {"a": '"a', "c": 'c"'}),
        ('"a" e\tx\nb\x85e\ty\nc\tx\nd\ty\n', {}, {"a": '"a" e', "b": "b\x85e"}),
        ("a,;x\nb,;y\nc,;x\nd,;y", {"separator": ";"}, {x: f"{x}," for x in "abcd"}),
        ("NA,x\nnull,y\nc,x\nd,y", {}, {"a": "NA", "b": "null"}),
    ],
)
def test_tables_are_read_as_people_save_them(contents, options, changed):
    expected = [(changed.get(text, text), label) for text, label in PLAIN]
    assert tables.labelled_texts(contents, **options)[0] == expected


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ("", {}, "no rows of a text and a label"),
        ("a\nb\nc\n", {}, "no rows of a text and a label"),
        ("a,x\n\nb,e,y\nc,x\nd,y", {}, "Line 3 has 3 cells, but most have 2"),
        ("a,;x\nb,;y\nc,;x\nd,;y", {}, "Name it with --separator"),
        ("a,p,x\nb,p,y\nc,q,x\nd,q,y", {}, "Say which columns"),
        ("a,x\nb,x\nc,x\nd,x", {}, "has 1 labels in 4 rows"),
        ("a,x\nb,y\nc,x\nd,y", {"label": "mood"}, "--label-column is 'mood'"),
        ("a,x\nb,y\nc,x\nd,y", {"label": "1"}, "which repeat"),
    ],
)
def test_an_unclear_table_gets_a_message(contents, options, message):
    with pytest.raises(ValueError, match=message):
        tables.labelled_texts(contents, **options)


WORDS = ["?", "good", "bad", "a", "very", "phone", "case", "zoë", "saw", "nine", "cats"]


def save_text_model(folder, config):
    dpt.models.from_config(config).save_pretrained(folder / "model")
    words = {"type": "WordLevel", "vocab": {x: i for i, x in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "model/tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": []}))


def for_text(folder):
    save_text_model(folder, cases.BERT | {"model_type": "bert", "max_position_embeddings": 12})
    draw = np.random.default_rng(0).choice
    rows = [
        f'"{word}\n{" ".join(draw(WORDS[3:], i % 12))}";{label}\n'
        for i in range(30)
        for word, label in [("good", "schön"), ("bad", "übel")]
    ]
    (folder / "data").write_text("".join(["Satz;Urteil\n", *rows]), "utf-8-sig")
    return ["--learning-rate", 0.02, "--batch-size", 7, "--epochs", 8]


def for_images(folder):
    dpt.models.from_config(cases.RESNET | {"model_type": "resnet"}).save_pretrained(
        folder / "model"
    )
    processor = {"size": {"shortest_edge": 16}, "image_mean": [0.5] * 3, "image_std": [0.2] * 3}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(processor))
    for name in ("blue", "red"):
        (folder / "data" / name).mkdir(parents=True)
        for i in range(15):
            image = Image.blend(*(Image.new("RGB", (20, 9 + i), x) for x in (name, "grey")), i / 30)
            image.save(folder / "data" / name / f"{i}.png")
    return ["--learning-rate", 0.02, "--batch-size", 5, "--epochs", 8]


def for_lora(folder):
    save_text_model(folder, cases.LLAMA | {"model_type": "llama", "initializer_range": 0.5})
    (folder / "data").write_text("zoë saw nine cats\n" * 20, "utf-16")
    return ["--learning-rate", 0.03, "--context", 6, "--steps", 60, "--sample-length", 6]


def run(kind, folder, options, workers=1, launcher=(), **others):
    program = [*launcher, EXAMPLES / f"finetune_{kind}.py", "--model", "model", "--data", "data"]
    way, variables = "shm" if workers > 1 else "cpu_num", {"DPT_BITWISE_SHARDS": "2"}
    return jobs.run([*program, *options], workers, way, variables, cwd=folder, **others)


SET_UPS = {"text": for_text, "images": for_images, "lora": for_lora}


@pytest.mark.parametrize(
    ("kind", "labels"),
    [("text", ["schön", "übel"]), pytest.param("images", ["blue", "red"], marks=pytest.mark.slow)],
)
def test_a_classifier_learns_and_is_saved_with_its_labels(kind, labels, tmp_path):
    assert "epoch 8: accuracy 100.00%" in run(kind, tmp_path, SET_UPS[kind](tmp_path)).stdout
    saved = dpt.models.from_pretrained(tmp_path / "tuned-data")
    assert list(saved.config["id2label"].values()) == labels


@pytest.mark.slow
def test_adapters_learn_the_text(tmp_path):
    job = run("lora", tmp_path, [*for_lora(tmp_path), "--prompt", "zoë"])
    assert job.stdout.endswith("\nzoë saw nine cats zoë saw nine\n")
    model = dpt.models.from_pretrained(tmp_path / "model")
    dpt.models.load_lora(model, tmp_path / "tuned-data")
    assert model([[7, 8, 9, 10]]).argmax(-1).tolist() == [[8, 9, 10, 7]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", SET_UPS)
def test_it_passes_the_check_and_two_workers_resume_to_the_same_bits(kind, tmp_path):
    options, output = SET_UPS[kind](tmp_path), tmp_path / "tuned-data"
    assert "PASSED" in run(kind, tmp_path, options, 2, ["--check"]).stdout
    assert not output.exists()

    run(kind, tmp_path, options)
    (weights,) = output.glob("*.safetensors")
    expected = load_file(weights)
    weights.unlink()
    max(output.glob("checkpoints/checkpoint-*")).unlink()
    assert re.search("Resuming after (epoch 7|step 40)", run(kind, tmp_path, options, 2).stdout)
    np.testing.assert_equal(load_file(weights), expected)

    refused = run(kind, tmp_path, [*options, "--model", tmp_path / "model"], check=False)
    assert refused.returncode and "another model or other data" in refused.stderr
