"""Model files are data: whatever they hold, they are run safely or refused clearly."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dpt
from dpt import nn, static
from dpt.inference import ModelError
from dpt.inference.layers import saved_layer
from dpt.ir.dims import Symbol
from dpt.ir.op import REGISTRY, Op, Type
from dpt.static.models import files, format
from dpt.tensor.dispatch import apply, apply_all
from dpt.testing import runs
from tests import jobs, public_api
from tests.inference.models import Classifier, assert_match, eager_outputs, predictor_of
from tests.inference.mutations import write_sealed
from tests.ops.checkers import draw

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def paths(prefix):
    dpt.jit.save(Classifier(), prefix, Classifier.spec)
    return files.Paths.of(prefix)


def test_a_model_of_version_1_still_gives_its_results():
    """Never save this fixture again: it stands for the files that users have."""
    cases = json.loads((VERSION_1 / "results.json").read_text())
    texts = [np.array(text, "int64") for text in cases["texts"]]
    outputs = predictor_of(VERSION_1 / "model").run([texts, cases["extra"]])
    assert_match(outputs, [np.float32(cases["scores"])])


@pytest.mark.parametrize("op", public_api.STORED_OPS, ids=repr)
def test_every_op_survives_the_saved_form(op):
    for sample in op.samples:
        layer = nn.Layer()
        layer.forward = lambda *xs, attrs=sample.attrs: apply_all(op, *xs, **attrs)
        arrays = draw(sample, "float32")
        document, weights = saved_layer(layer, arrays)
        saved = format.Saved(json.loads(json.dumps(document)), weights)
        program, outputs = files.read_model(saved, format.MEMORY_LIMIT)
        feed = dict(zip(program._recorder.feeds, arrays, strict=True))
        results = static.Executor().run(program, feed, list(outputs.values()))
        assert_match(results, eager_outputs(layer, arrays), tolerance=0)


def test_half_precision_and_infinities_are_kept(prefix):
    layer = nn.Linear(3, 2)
    layer.weight = layer.create_parameter([3, 2], dtype="bfloat16")
    layer.forward = lambda x: dpt.maximum(x.astype("bfloat16") @ layer.weight, -np.inf).astype("f2")
    x = np.float32([[1, 2, 3]])
    dpt.jit.save(layer, prefix, [x])
    program, _, fetches = static.load_inference_model(prefix, static.Executor())
    results = static.Executor().run(program, {"x": x}, fetches)
    assert_match(results, eager_outputs(layer, [x]), tolerance=0)


def test_a_custom_op_must_be_registered_first(prefix):
    op = Op(
        "both_signs",
        lambda x, scales, note: [Type(x.shape, x.dtype)] * 2,
        lambda xp, x, scales, note: [xp.minimum(x, scale) for scale in scales],
        several=True,
    )
    try:
        layer = nn.Layer()
        layer.forward = lambda x: apply_all(op, x, scales=(np.inf, 0.5), note=None)[::-1]
        dpt.jit.save(layer, prefix, [static.InputSpec([None])])
        assert_match(predictor_of(prefix).run([[1, 0]]), np.float32([[0.5, 0], [1, 0]]))
        layer.forward = lambda x: apply_all(op, x, scales=(1, 2), note=print)
        with pytest.raises(ModelError, match="attribute of type builtin_function_or_method"):
            dpt.jit.save(layer, prefix, [static.InputSpec([None])])
    finally:
        del REGISTRY[op.name]
    with pytest.raises(ModelError, match=r"'both_signs' is not registered.*load its library"):
        predictor_of(prefix)


def test_paths_as_users_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    dpt.jit.save(Classifier(), "~/m", Classifier.spec)
    dpt.onnx.convert("~/m.program.json", "~/m")
    assert sorted(os.listdir()) == ["m.onnx", "m.program.json", "m.weights.safetensors"]
    assert static.load_inference_model("m.weights.safetensors", static.Executor())[1] == ["image"]
    config = dpt.inference.Config("~/m.program.json", "~/m.weights.safetensors")
    assert dpt.inference.create_predictor(config).get_input_names() == ["image"]


def test_a_check_of_equivalence_replaces_no_model(prefix):
    with runs.Run(1).watching():
        dpt.jit.save(Classifier(), prefix, Classifier.spec)
        dpt.onnx.export(Classifier(), prefix, Classifier.spec)
    assert not prefix.parent.exists()


def test_line_ends_indentation_and_a_byte_order_mark_do_no_harm(paths, prefix):
    expected = predictor_of(prefix).run(Classifier.inputs(2))
    text = json.dumps(json.loads(paths.program.read_text()), indent=4, sort_keys=True)
    paths.program.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_match(predictor_of(prefix).run(Classifier.inputs(2)), expected, tolerance=0)


def edit(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def resize(size):
    return lambda path: os.truncate(path, size)


DAMAGE = {
    "cut short, or is not JSON": (0, resize(300)),
    "cut short or damaged": (1, resize(300)),
    "is not JSON: maximum recursion": (0, lambda path: path.write_text("[" * 100_000)),
    "not a program that dpt saved": (0, lambda path: path.write_text("[]")),
    "version 3, and this release reads up to version 2": (0, edit(b'n": 1', b'n": 3')),
    "does not match its checksum": (0, edit(b'"add"', b'"subtract"')),
    "program file has 16,777,217 bytes; the limit": (0, resize(2**24 + 1)),
    "weights file has 68,719,476,737 bytes; the limit": (1, resize(2**36 + 1)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message, paths, prefix):
    which, damage = DAMAGE[message]
    damage(paths[which])
    with pytest.raises(ModelError, match=f"{prefix}.*{message}"):
        static.load_inference_model(prefix, static.Executor())


def test_weights_of_another_save_or_none(paths, prefix, tmp_path):
    dpt.jit.save(Classifier(), tmp_path / "other", Classifier.spec)
    shutil.move(files.Paths.of(tmp_path / "other").weights, paths.weights)
    with pytest.raises(ModelError, match="comes from another save"):
        predictor_of(prefix)
    with pytest.raises(FileNotFoundError, match=r"no file .*other\.weights\.safetensors"):
        predictor_of(tmp_path / "other")


def test_a_failed_save_leaves_the_old_model(paths, prefix, monkeypatch):
    before = {path: path.read_bytes() for path in prefix.parent.iterdir()}

    def fill_the_disk(weights, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        dpt.jit.save(Classifier(), prefix, Classifier.spec)
    assert {path: path.read_bytes() for path in prefix.parent.iterdir()} == before


def crafted(prefix, weights, *operations):
    """A sealed model of these weights, loaded in order, and then of (op, inputs, attributes)."""
    types = {name: {"dtype": x.dtype.name, "shape": list(x.shape)} for name, x in weights.items()}
    entries = [("load", [], {"name": name}, kind) for name, kind in types.items()]
    for op, inputs, attributes, dtype, axes in operations:
        entries.append((op, inputs, attributes, {"dtype": dtype, "shape": [None] * axes}))
    document = {
        "format": format.FORMAT,
        "version": 1,
        "inputs": [],
        "weights": [{"name": name, **kind} for name, kind in types.items()],
        "operations": [
            {"op": op, "inputs": inputs, "attributes": attributes, "outputs": [kind]}
            for op, inputs, attributes, kind in entries
        ],
        "outputs": [{"name": "y", "value": len(entries) - 1}],
    }
    write_sealed(prefix, document, weights)
    return prefix


WEIGHTS = {
    "single": np.ones((4, 4), "float32"),
    "double": np.ones((4, 4)),
    "zeros": np.zeros(4, "int64"),
    "huge": np.full(4, 2**62),
    "none": np.zeros((4, 0), "int64"),
}
WINDOW = {"axis": 0, "start": 0, "length": 2, "step": 1}
DOUBLING = [("repeat", [2, 2], {"shape": [{"size": "n"}]}, "int64", 1)] + [
    ("concat", [i, i], {"axis": 0}, "int64", 1) for i in range(5, 60)
]
ATTACKS = {
    "not matrices of one kind": [("matmul", [1, 0], {}, "float64", 2)],
    "divide cannot take": [("divide", [2, 2], {}, "int64", 1)],
    "logical_and cannot take": [("logical_and", [0, 0], {}, "float32", 2)],
    "add cannot take": [("add", [0], {}, "float32", 2)],
    "attribute 'tables' of remainder": [("remainder", [0, 0], {"tables": [0]}, "float32", 2)],
    "names an axis": [("slice", [0], WINDOW | {"axis": -1}, "float32", 2)],
    "position 4 is outside": [("slice", [0], WINDOW | {"start": 3}, "float32", 2)],
    "step cannot be zero": [("slice", [0], WINDOW | {"step": 0}, "float32", 2)],
    "size is out of range": [("reshape", [0], {"shape": [-1, -16]}, "float32", 2)],
    "cannot be the lengths": [("pool", [0, 4], {}, "float32", 3)],
    "cannot be repeated": [("repeat", [0, 2], {"shape": [4, 9]}, "float32", 2)],
    "lengths do not add up": [("repeat", [0, 3], {"shape": [0, 4]}, "float32", 2)],
    "may not hold the op 'bag'": [("bag", [0, 2, 2], {}, "float32", 2)],
    "may not hold the op 'fused'": [("fused", [0], {}, "float32", 2)],
    "over the limit of 8,192 MiB": [("iota", [], {"length": 2**40}, "int64", 1)],
    "1,000,000 terms in all": DOUBLING,
    "nothing gives the size 'n'": [("iota", [], {"length": {"size": "n"}}, "int64", 1)],
    "value must be an array": [("constant", [0], {}, "float32", 2)],
    "value 5 is not defined": [("exp", [5], {}, "float32", 2)],
    "is not a dtype": [("cast", [0], {"dtype": {"dtype": "O"}}, "float32", 2)],
    r"exp gives \['float32": [("exp", [0], {}, "float64", 2)],
}


@pytest.mark.parametrize("message", ATTACKS)
def test_what_could_harm_native_code_is_refused(message, prefix):
    with pytest.raises(ValueError, match=message):
        predictor_of(crafted(prefix, WEIGHTS, *ATTACKS[message])).run([])


def test_unchecked_ids_and_lengths_stay_inside_the_arrays(prefix):
    take, pool = ("take", [0, 3], {}, "float32", 2), ("pool", [5, 3], {}, "float32", 2)
    for operations, element in [([take], 1), ([take, pool], 0)]:
        (result,) = predictor_of(crafted(prefix, WEIGHTS, *operations)).run([])
        np.testing.assert_array_equal(result, np.full((4, 4), element))


def test_a_size_that_explodes_with_the_batch_is_refused_by_every_runner(prefix):
    layer = nn.Layer()
    layer.forward = lambda x: apply(REGISTRY["iota"], length=(x.shape[0] - 1) * 2**50)
    dpt.jit.save(layer, prefix, [static.InputSpec([None])])
    program, _, fetches = static.load_inference_model(prefix, static.Executor())
    for runnable in (program, static.CompiledProgram(program)):
        assert static.Executor().run(runnable, {"x": [1]}, fetches)[0].shape == (0,)
        with pytest.raises(ModelError, match="over the limit"):
            static.Executor().run(runnable, {"x": [1, 2]}, fetches)


def test_a_size_that_depends_on_elements_is_checked_when_it_is_found(prefix):
    op = Op("positives", lambda x, n: Type((n,), x.dtype), lambda xp, x, n: x[x > 0])

    try:
        layer = nn.Layer()
        layer.forward = lambda x: apply(op, x, n=Symbol("n")) @ np.ones((2, 1), "float32")
        dpt.jit.save(layer, prefix, [static.InputSpec([None])])
        program, _, fetches = static.load_inference_model(prefix, static.Executor())
        predictor, compiled = predictor_of(prefix), static.CompiledProgram(program)
        for run in (
            lambda x: predictor.run([x]),
            lambda x: static.Executor().run(program, {"x": x}, fetches),
            lambda x: static.Executor().run(compiled, {"x": x}, fetches),
        ):
            with pytest.raises(ValueError, match="cannot"):
                run([1, -1, -2])
            assert_match(run([1, -1, 2]), [np.float32([3])])
        layer.forward = lambda x: [apply(op, x, n=Symbol("n")), dpt.arange(Symbol("n") * 2**50)]
        dpt.jit.save(layer, prefix, [static.InputSpec([None])])
        with pytest.raises(ModelError, match="over the limit"):
            predictor_of(prefix).run([[1]])
    finally:
        del REGISTRY[op.name]


def test_text_stays_text(prefix):
    message, name = "{0.__class__} {} {} %s {:>999999999}", '*/ evil(); "{x}%n'
    layer = nn.Embedding(3, 2)
    layer.weight._name = name + "w"
    document, weights = copy.deepcopy(saved_layer(layer, [static.InputSpec([1], "int64", name)]))
    next(x for x in document["operations"] if x["op"] == "require")["attributes"]["message"] = (
        message
    )
    write_sealed(prefix, document, weights)
    predictor = predictor_of(prefix)
    with pytest.raises(ValueError, match="__class__") as caught:
        predictor.run({name: [7]})
    assert str(caught.value).startswith("{0.__class__} 7 {} %s {:>999999999} (at the model")
    assert not any("evil" in source for source in dpt.backends.cpu.kernels._addresses)


@pytest.mark.slow
def test_mutated_files_are_run_or_refused(tmp_path):
    """In a process of its own, so that a crash in C fails just this test."""
    job = jobs.run(["-m", "tests.inference.mutations", tmp_path, 0, 300], way="cpu_num")
    counts = json.loads(job.stdout)
    assert counts["refused"] > 200
    assert counts["ran"] > 5
