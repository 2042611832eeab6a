import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dpt
from dpt import nn, static
from dpt.nn import functional as F
from tests.compiler.programs import named, stages, whole_program
from tests.nn.recurrent_cases import LENGTHS, RECORD, cases, filled, flat, results
from tests.nn.transformer_cases import numbers

PADDLE = {name: x for name, x in json.loads(RECORD.read_text()).items() if name != "source"}
UNCOMPILED = static.ExecutionStrategy(use_compiled_plan=False)


@pytest.fixture(autouse=True)
def in_float64():
    dpt.set_default_dtype("float64")


@pytest.mark.parametrize("name", PADDLE)
def test_names_values_and_gradients_are_paddles(name, monkeypatch):
    layer, x, call = cases(dpt)[name]
    assert list(filled(layer).state_dict()) == PADDLE[name]["keys"]
    monkeypatch.setenv("DPT_BITWISE_SHARDS", "4")

    def function(x):
        return results(dpt, layer, x, call)

    strategy = None if name in ("padded lstm", "ctc") else UNCOMPILED
    for run in (function, dpt.data_parallel(function, exec_strategy=strategy)):
        found = run(dpt.to_tensor(x))
        assert [y.shape for y in found] == PADDLE[name]["shapes"]
        values = np.concatenate([y.numpy().ravel() for y in found])
        assert_allclose(values, PADDLE[name]["values"], rtol=0, atol=1e-9)


def test_a_padded_model_with_ctc_gathers_nothing():
    def build(x, lengths, labels, counts):
        gru = nn.GRU(2, 3, 2, "bidirect", time_major=True, dropout=0.1)
        scores, _ = gru(dpt.tanh(x).transpose([1, 0, 2]), sequence_length=lengths)
        loss = F.ctc_loss(scores, labels, lengths, counts)
        dpt.optimizer.SGD(0.1).minimize(loss)
        return [loss]

    feeds = {"x": numbers(3, 4, 2), "lengths": LENGTHS, "labels": np.ones((3, 2), "int64")}
    program = stages(whole_program(build, **feeds, counts=LENGTHS // 2), 2)["partition"]
    assert not named(program, "all_gather")
    for scan in named(program, "scan"):
        assert all(repr(y.placement) != "Replicated" for y in scan.outputs)


def test_padding_may_hold_anything():
    lstm, clean = nn.LSTM(2, 3, direction="bidirect"), numbers(3, 4, 2)
    dirty = np.where(np.arange(4)[:, None] < LENGTHS[:, None, None], clean, np.nan)
    found = [
        results(dpt, lstm, dpt.to_tensor(x), lambda f, x: f(x, None, LENGTHS))
        for x in (clean, dirty)
    ]
    for pair in zip(*found, strict=True):
        assert_array_equal(*pair)


def test_dropout_lies_between_the_layers_and_only_in_training():
    gru, x = nn.GRU(2, 3, 2, dropout=0.5), numbers(3, 4, 2)
    dpt.seed(1)
    expected = gru[1](F.dropout(gru[0](x)[0], 0.5))[0]
    dpt.seed(1)
    assert_array_equal(gru(x)[0], expected)
    assert_array_equal(gru.eval()(x)[0], gru[1](gru[0](x)[0])[0])


@pytest.mark.parametrize("time_major", [False, True])
def test_one_step_at_a_time_gives_the_whole_sequence(time_major):
    lstm, axis = nn.LSTM(2, 3, 2, time_major=time_major), int(not time_major)
    expected, last = lstm(x := dpt.to_tensor(numbers(4, 4, 2)))
    outputs, states = [], None
    for now in x.split(4, axis):
        output, states = lstm(now, states)
        outputs.append(output)
    assert_allclose(dpt.concat(outputs, axis), expected)
    assert_allclose(states, last)


def test_states_that_outweigh_the_batch_do_not_keep_it_whole():
    def build(x, h, c):
        outputs, states = nn.LSTM(2, 16, 2)(x, (h, c))
        dpt.optimizer.SGD(0.1).minimize(outputs.mean())
        return states

    state = np.zeros((2, 3, 16))
    program = stages(whole_program(build, x=numbers(3, 4, 2), h=state, c=state), 2)["partition"]
    assert all(repr(x.outputs[0].placement) == "Sharded(0, 2+1)" for x in named(program, "scan"))
    assert [x.attrs["cause"] for x in named(program, "all_gather")] == ["a result"] * 2


def test_a_replaced_parameter_takes_effect_or_is_refused():
    first, second, x = nn.GRU(2, 3), nn.GRU(2, 3), numbers(3, 4, 2)
    for name, parameter in first.named_parameters():
        setattr(second, name, parameter)
    assert_array_equal(first(x)[0], second(x)[0])
    nn.utils.weight_norm(first[0].cell, "weight_hh")
    assert_allclose(first(x)[0], second(x)[0])
    with pytest.raises(ValueError, match="weight_hh_l0 is no longer a parameter"):
        nn.utils.weight_norm(second, "weight_hh_l0")(x)


class Scaled(nn.LSTMCell):
    def forward(self, inputs, states=None, scale=1.0):
        h, states = super().forward(inputs["x"] * scale, states)
        return {"h": h, "sum": h.sum(1)}, states


def test_a_cell_of_ones_own_takes_structures_and_keywords():
    cell, x = Scaled(2, 3), dpt.to_tensor(numbers(3, 4, 2))
    outputs, last = nn.RNN(cell)({"x": x}, scale=2.0)
    states = None
    for t in range(4):
        output, states = cell({"x": x[:, t]}, states, 2.0)
        assert_allclose(outputs["h"][:, t], output["h"])
        assert_allclose(outputs["sum"][:, t], output["sum"])
    assert_allclose(last, states)


def test_a_cells_hooks_are_heeded():
    cell = nn.GRUCell(2, 3)
    cell.register_forward_post_hook(lambda cell, inputs, result: (result[0] * 0, result[1]))
    outputs, last = nn.RNN(cell)(numbers(3, 4, 2))
    assert not outputs.numpy().any() and last.numpy().all()


@pytest.mark.parametrize("kind", [nn.SimpleRNN, nn.LSTM, nn.GRU])
def test_states_keep_their_type_under_auto_cast(kind):
    dpt.set_default_dtype("float32")
    layer, x = kind(2, 3), numbers(3, 4, 2).astype("float32")
    exact = results(dpt, layer, dpt.to_tensor(x), lambda f, x: f(x))
    with dpt.amp.auto_cast(dtype="float16"):
        assert {y.dtype.name for y in flat(layer(x))} == {"float32"}
        rounded = results(dpt, layer, dpt.to_tensor(x), lambda f, x: f(x))
    for pair in zip(rounded, exact, strict=True):
        assert_allclose(*pair, atol=0.01)


def test_ctc_sums_every_path_that_spells_the_labels():
    scores, blank = numbers(4, 1, 3), 2
    p = F.softmax(scores[:, 0]).numpy()
    for labels in ([], [0], [1, 1], [0, 1, 0]):
        total = sum(
            p[range(4), path].prod()
            for path in itertools.product(range(3), repeat=4)
            if [c for c, _ in itertools.groupby(path) if c != blank] == labels
        )
        loss = F.ctc_loss(scores, np.array([labels], "int64"), [4], [len(labels)], blank)
        assert_allclose(loss, -np.log(total) / max(len(labels), 1))


def test_ctc_takes_classes_that_are_masked_out_and_hides_no_nan():
    scores = dpt.to_tensor([[[0, 0, -np.inf]], [[-np.inf, 0, 0]]], stop_gradient=False)
    loss = F.ctc_loss(scores, [[1]], [2], [1])
    assert_allclose(loss, -np.log(0.5))
    assert np.isfinite(dpt.grad(loss, scores)[0].numpy()).all()
    assert np.isnan(F.ctc_loss(scores * np.nan, [[1]], [2], [1]).item())


X = numbers(3, 4, 2)
MISTAKES = {
    r"\[batch, time, 5\], not \[3, 4, 2\]": lambda: nn.LSTM(5, 3)(X),
    r"\[time, batch, 2\], not \[4, 2\]": lambda: nn.GRU(2, 3, time_major=True)(X[0]),
    "not a ragged batch": lambda: nn.GRU(2, 3)([X[0], X[1, :2]]),
    r"here \[2, 3, 3\], but got \[3, 3\]": lambda: nn.GRU(2, 3, 2)(X, np.zeros((3, 3))),
    "a pair": lambda: nn.LSTM(2, 3)(X, np.zeros((1, 3, 3))),
    "sequence_length has 5, outside": lambda: nn.GRU(2, 3)(X, None, [1, 5, 2]),
    "one entry for each of 3 samples": lambda: nn.GRU(2, 3)(X, None, [1, 2]),
    "direction must be": lambda: nn.LSTM(2, 3, direction="backward"),
    "label 0 is the blank": lambda: F.ctc_loss(X, [[1], [0], [1], [1]], [3] * 4, [1] * 4),
    "input_lengths has 4": lambda: F.ctc_loss(X, [[1]] * 4, [4] * 4, [1] * 4),
    r"\[time, batch, classes\]": lambda: F.ctc_loss(X, [[1]] * 3, [4] * 3, [1] * 3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
