"""Saved and exported models that hold loops."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt import nn, static
from dpt.inference import ModelError
from dpt.inference.layers import saved_layer
from dpt.nn import functional as F
from dpt.static import InputSpec
from dpt.static.models import files, format
from tests.inference.models import assert_match, eager_outputs, predictor_of
from tests.inference.onnx_runs import exported, runner

VERSION_2 = Path(__file__).with_name("version_2")


class Tagger(nn.Layer):
    spec = (InputSpec([None, None], "int64", "ids"), InputSpec([None], "int64", "lengths"))

    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(5, 2), nn.LSTM(2, 2, direction="bidirect")
        self.cell = nn.GRUCell(2, 4)

    def forward(self, ids, lengths):
        def decode(h, now):
            h, _ = self.cell(self.table(now[0]), F.dropout(h, training=self.training))
            return dpt.scan(lambda g, _: (dpt.tanh(g + now[1]), None), h, length=2)[0], h

        encoded, (h, _) = self.lstm(self.table(ids.clip(0, 4)), None, lengths)
        return dpt.scan(decode, dpt.concat([h[0], h[1]], 1), (ids, encoded), axis=1)

    @staticmethod
    def inputs(rows, steps):
        random = np.random.default_rng(steps)
        return [random.integers(0, 5, (rows, steps)), random.integers(0, steps + 1, rows)]


def test_every_runner_takes_any_batch_and_length_and_keeps_the_bodys_checks(prefix):
    layer = Tagger()
    dpt.jit.save(layer, prefix, Tagger.spec)
    dpt.onnx.convert(prefix, prefix)
    loaded = dpt.jit.load(prefix)
    runners = predictor_of(prefix).run, runner(prefix), lambda xs: [y.numpy() for y in loaded(*xs)]
    for run in runners:
        for inputs in (Tagger.inputs(3, 7), Tagger.inputs(1, 1), Tagger.inputs(2, 0)):
            assert_match(run(inputs), eager_outputs(layer, inputs))
        with pytest.raises(Exception, match=r"Id 9 is outside|out of data bounds"):
            run([np.array([[1, 9]]), np.array([2])])


def test_a_time_major_layer_and_ctc_export_with_a_free_length(prefix):
    layer = nn.SimpleRNN(2, 3, 2, time_major=True, dropout=0.5).eval()

    def forward(x, labels, lengths):
        return F.ctc_loss(layer(x)[0], labels, lengths, lengths // 2, reduction="none")

    spec = [
        InputSpec([None, None, 2]),
        InputSpec([None, None], "int64"),
        InputSpec([None], "int64"),
    ]
    x = np.random.default_rng(0).normal(size=(6, 2, 2)).astype("float32")
    inputs = [x, np.array([[1, 2, 2], [2, 1, 1]]), np.array([6, 3])]
    assert_match(exported(forward, spec, prefix)(inputs), [forward(*inputs).numpy()])


def test_a_trained_program_is_saved_without_what_its_gradient_needs(prefix):
    dpt.enable_static()
    x = static.data("x", [-1, -1, 2])
    y = nn.GRU(2, 3)(x)[0]
    dpt.optimizer.SGD(0.1).minimize(y.mean())
    executor, feed = static.Executor(), np.ones((2, 4, 2), "float32")
    executor.run(static.default_startup_program())
    static.save_inference_model(prefix, [x], [y], executor)
    document = json.loads(files.Paths.of(prefix).program.read_text())
    assert [len(x["outputs"]) for x in document["operations"] if x["op"] == "scan"] == [2]
    assert_match(predictor_of(prefix).run([feed]), executor.run(None, {x: feed}, [y]))


def test_only_a_model_with_a_body_needs_version_2():
    assert saved_layer(nn.Linear(2, 2), [InputSpec([1, 2])]).document["version"] == 1
    assert saved_layer(nn.GRU(2, 2), [InputSpec([1, 3, 2])]).document["version"] == 2


def test_a_model_of_version_2_still_gives_its_results():
    """Never save this fixture again: it stands for the files that users have."""
    cases = json.loads((VERSION_2 / "results.json").read_text())
    outputs = predictor_of(VERSION_2 / "model").run([cases["ids"], cases["lengths"]])
    assert_match(outputs, list(map(np.float32, cases["outputs"])))


LOAD = {"op": "load", "inputs": [], "attributes": {"name": "w"}, "outputs": []}
DAMAGE = {
    "do not fit its body": lambda scan, body: scan.update(carries=2),
    "time cannot lie": lambda scan, body: scan.update(output_axes=[5]),
    "stands where": lambda scan, body: scan.update(length=4),
    "may not hold the op 'load'": lambda scan, body: body["operations"].append(LOAD),
    "value 99 is not defined": lambda scan, body: body["outputs"].append(99),
    "nothing gives the size 'n'": lambda scan, body: body["inputs"][0].update(
        sizes=[{"size": "n"}]
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_body_is_refused(message):
    document, weights = copy.deepcopy(saved_layer(nn.GRU(2, 2), [InputSpec([1, 3, 2])]))
    (scan,) = (x["attributes"] for x in document["operations"] if x["op"] == "scan")
    DAMAGE[message](scan, scan["body"]["body"])
    with pytest.raises(ModelError, match=message):
        files.read_model(format.Saved(document, weights), format.MEMORY_LIMIT)
