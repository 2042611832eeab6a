import json
import re
import sys

import numpy as np
import pytest

import dpt
from dpt import callbacks, nn
from dpt.io import DataLoader, TensorDataset
from dpt.nn import functional as F
from dpt.static import InputSpec
from tests.hapi.cases import CASES, RECORDED, WEIGHT, X, Y, dataset, prepared
from tests.hapi.training import at

pytestmark = pytest.mark.filterwarnings("error")
DATA = dataset(dpt)


@pytest.mark.parametrize("name", CASES)
def test_results_are_paddles(name):
    (text, numbers), recorded = CASES[name](dpt), json.loads(RECORDED.read_text())[name]
    assert text == recorded[0]
    np.testing.assert_allclose(numbers, recorded[1], rtol=1e-5, atol=1e-6)


def test_a_pool_changes_nothing_and_a_short_batch_weighs_by_its_rows(monkeypatch, capsys):
    monkeypatch.setenv("CPU_NUM", "3")
    scores = X @ WEIGHT
    loss = np.mean(np.log(np.exp(scores).sum(1)) - scores[range(22), Y[:, 0]])
    right = np.mean(scores.argmax(1) == Y[:, 0])
    model = prepared(dpt, rate=0)
    model.fit(DATA, DATA, batch_size=10, log_freq=3)
    logs = model.evaluate(DATA, 10, verbose=1)
    assert logs["loss"] == pytest.approx([loss]) and logs["acc_top1"] == right
    out, err = capsys.readouterr()
    results = f"loss {loss:.4g}, acc_top1 {right:.4g}, acc_top2 {logs['acc_top2']:.4g}"
    titles = "epoch 1", "epoch 1, validation", "evaluation"
    assert out.splitlines() == [f"{title}: {results}" for title in titles]
    assert re.fullmatch(r"(epoch 1.*: batch 3 of 3: [\d,]+ samples/s, loss .*\n){2}", err)
    (batches,) = model.predict(DATA, 10)
    assert [len(batch) for batch in batches] == [10, 10, 2]
    np.testing.assert_allclose(np.concatenate(batches), scores, atol=1e-6)


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    prepared(dpt).fit(DATA, batch_size=11, verbose=1)
    assert re.search(r"epoch 1: +0%.* 0/2 ", capsys.readouterr().err)


def test_a_step_is_traced_once_yet_follows_changes_to_the_loss_and_the_network():
    class Counting(nn.Linear):
        def forward(self, x):
            traces.append(None)
            return super().forward(x) * self.gain

    traces, factor, network = [], 1, Counting(4, 3)
    network.gain, model = 1, dpt.Model(network)
    optimizer = dpt.optimizer.SGD(0.0, model.parameters())
    model.prepare(optimizer, lambda scores, _: scores.sum() * factor, dpt.metric.Accuracy())
    model.fit(DATA, DATA, 22, epochs=2, verbose=0)
    early = len(traces)
    model.fit(DATA, DATA, 22, epochs=4, verbose=0)
    assert len(traces) == early <= 3
    ((first,), _), factor = model.train_batch(X, Y), 2
    assert model.train_batch(X, Y)[0] == [2 * first]
    network.gain = 2
    assert model.train_batch(X, Y)[0] == [4 * first]
    optimizer.set_lr(1)
    network.weight.stop_gradient, before = True, network.weight.tolist()
    model.train_batch(X, Y)
    assert network.weight.tolist() == before and network.bias.abs().min() > 0


class TwoHeads(nn.Layer):
    def forward(self, x, offset=None):
        return x.sum(1), x[:, 0] if offset is None else x[:, 0] + offset


class Largest(dpt.metric.Metric):
    def reset(self):
        self.largest = 0

    def compute(self, total, first, label):
        return first.numpy().max()

    def update(self, largest):
        self.largest = max(self.largest, largest)

    def accumulate(self):
        return self.largest

    def name(self):
        return "largest"


@pytest.mark.parametrize(
    ("samples", "offset"),
    [
        ([(x, 2.0) for x in X], 0),
        ([(x, 1.0, 2.0) for x in X], 1),
        ([{"label": 2.0, "offset": 1.0, "x": x} for x in X], 1),
    ],
    ids=["default", "optional", "dict"],
)
def test_a_batch_is_split_into_inputs_and_labels(samples, offset):
    model = dpt.Model(TwoHeads())
    model.prepare(None, lambda a, b, label: [a.mean(), (b * label).mean()], Largest())
    logs, first = model.evaluate(samples, 9, verbose=0), X[:, 0] + offset
    assert logs["loss"] == pytest.approx([X.sum(1).mean(), 2 * first.mean()], abs=1e-6)
    assert logs["largest"] == pytest.approx(first.max())
    outputs = model.predict(samples, 9, stack_outputs=True)
    np.testing.assert_allclose(outputs, [X.sum(1), first], atol=1e-6)


def test_a_ragged_batch_weighs_by_its_samples():
    class Pool(nn.Layer):
        def forward(self, texts):
            return F.sequence_pool(texts, "sum")

    texts = [np.ones(length, "float32") for length in (1, 2, 9)]
    model = dpt.Model(Pool())
    model.prepare(loss=dpt.mean)
    loader = DataLoader(texts, batch_size=2, collate_fn=lambda samples: (samples,))
    assert model.evaluate(loader, verbose=0) == {"loss": [4]}


def test_a_stream_trains_as_a_data_set_does_and_num_iters_spans_epochs():
    class Stream(dpt.io.IterableDataset):
        def __iter__(self):
            return iter(DATA)

    whole, streamed, by_hand = prepared(dpt), prepared(dpt), prepared(dpt)
    options = {"batch_size": 8, "accumulate_grad_batches": 2, "num_iters": 4, "verbose": 0}
    whole.fit(DATA, shuffle=False, **options)
    streamed.fit(Stream(), **options)
    for start, update in (0, False), (8, True), (16, True), (0, True):
        by_hand.train_batch(X[start : start + 8], Y[start : start + 8], update)
    for model in whole, streamed:
        np.testing.assert_allclose(model.network.weight, by_hand.network.weight, 1e-6)


def test_a_callback_may_evaluate_in_mid_epoch():
    def trained(*listed):
        dpt.seed(0)
        model.network.weight.set_value(WEIGHT)
        last = type("Last", (callbacks.Callback,), {"on_train_end": lambda _, x: logs.append(x)})
        model.fit(DATA, batch_size=11, verbose=0, callbacks=[last(), *listed])

    model, logs = prepared(dpt, rate=0), []
    trained()
    trained(at("on_train_batch_end", 1, lambda: model.evaluate(DATA, 11, verbose=0, num_iters=1)))
    assert logs[0] == logs[1] and model.network.training


def test_a_plateau_schedule_gets_the_loss_and_a_good_epoch_never_stops_the_run():
    schedule = dpt.optimizer.lr.ReduceOnPlateau(0.01, patience=0, threshold=0.9)
    stopping = callbacks.EarlyStopping()
    prepared(dpt, schedule).fit(DATA, DATA, 22, 3, verbose=0, callbacks=stopping)
    assert schedule.last_epoch == 3 and schedule() == pytest.approx(1e-4)
    assert callbacks.EarlyStopping("auc").mode == "max"


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"amp_configs": {"init_loss_scaling": 128}}, 2e-3), ({"micro_batches": 2}, 1e-6)],
    ids=["amp", "micro-batches"],
)
def test_options_of_the_step_keep_its_result(options, tolerance):
    plain, other = prepared(dpt), prepared(dpt)
    other.prepare(other.optimizer, nn.CrossEntropyLoss(), **options)
    for model in plain, other:
        model.fit(DATA, batch_size=22, shuffle=False, verbose=0)
    np.testing.assert_allclose(other.network.weight, plain.network.weight, atol=tolerance)
    assert np.abs(other.network.weight.numpy() - WEIGHT).max() > 0.01


def test_a_saved_model_trains_on_and_serves(tmp_path):
    model, loaded = prepared(dpt), prepared(dpt)
    model.train_batch(X, Y)
    model.save(tmp_path / "run/v1.5")
    loaded.load(tmp_path / "run/v1.5.pdparams")
    for each in model, loaded:
        each.train_batch(X, Y)
    assert loaded.network.weight.tolist() == model.network.weight.tolist()
    model.save(tmp_path / "served", training=False)
    served = dpt.jit.load(tmp_path / "served")
    np.testing.assert_allclose(served(X[:3]), model.network(X[:3]), 1e-6)


def test_a_load_that_does_not_fit_changes_nothing(tmp_path):
    prepared(dpt).save(tmp_path / "model")
    wider, other = dpt.Model(nn.Linear(5, 3)), dpt.Model(nn.Linear(4, 3))
    wider.network.bias.set_value([1, 1, 1])
    with pytest.raises(ValueError, match=r"weight is \[4, 3\] there, and \[5, 3\] here"):
        wider.load(tmp_path / "model")
    assert wider.network.bias.tolist() == [1, 1, 1]
    with pytest.warns(UserWarning, match="does not fit"):
        wider.load(tmp_path / "model", skip_mismatch=True)
    assert wider.network.bias.tolist() == [0, 0, 0]
    other.prepare(dpt.optimizer.Adam(parameters=other.parameters()))
    before = other.network.weight.tolist()
    with pytest.raises(ValueError, match="reset_optimizer=True"):
        other.load(tmp_path / "model")
    assert other.network.weight.tolist() == before
    other.load(tmp_path / "model", reset_optimizer=True)
    assert other.network.weight.tolist() == WEIGHT.tolist()


def test_a_summary_counts_a_shared_layer_once_and_changes_nothing(capsys):
    shared, norm = nn.Linear(2, 2), nn.BatchNorm1D(2)
    network = nn.Sequential(nn.Embedding(5, 2), shared.eval(), norm, shared)
    counts = dpt.Model(network, InputSpec([None], "int64")).summary()
    assert counts == {"total_params": 10 + 6 + 8, "trainable_params": 10 + 6 + 4}
    assert re.search(r"0 \(Embedding\) +\[1\] +\[1, 2\] +10\n", capsys.readouterr().out)
    assert dpt.summary(network, input=np.arange(3)) == counts
    assert norm.training and not shared.training and not norm._mean.numpy().any()
    assert not shared._post_hooks


def test_options_with_no_effect_are_warned_of():
    with pytest.warns(UserWarning) as caught:
        loader = DataLoader(DATA, batch_size=22)
        prepared(dpt).fit(loader, batch_size=5, verbose=0, callbacks=callbacks.EarlyStopping())
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert "has its own, 22" in str(caught[0].message) and "eval_data" in str(caught[1].message)


def with_loss(model, loss):
    model.prepare(model.optimizer, loss)
    return model


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: dpt.Model(nn.Linear), "takes an nn.Layer"),
        (lambda m: dpt.Model(m.network).fit(DATA), r"Call prepare\(optimizer, loss\)"),
        (lambda m: dpt.Model(m.network).evaluate(DATA), "nothing to measure"),
        (lambda m: m.prepare(nn.MSELoss()), "an optimizer first"),
        (lambda m: m.prepare(None, nn.MSELoss), "a layer such as"),
        (lambda m: m.prepare(metrics="accuracy"), "dpt.metric.Metric"),
        (lambda m: m.prepare(metrics=[dpt.metric.Auc()] * 2), "called 'auc'"),
        (lambda m: m.prepare(amp_configs="O2"), "'O0' or 'O1'"),
        (lambda m: m.fit((X, Y)), "TensorDataset"),
        (lambda m: m.fit(X, Y), "TensorDataset"),
        (lambda m: m.fit(DATA, batch_size=23, drop_last=True), "gave no batch"),
        (lambda m: m.fit(DATA, eval_freq=0), "eval_freq must be"),
        (lambda m: m.fit(DATA, callbacks=[callbacks.EarlyStopping]), "not an instance"),
        (lambda m: m.fit(DATA, DATA, callbacks=callbacks.EarlyStopping("val_loss")), "acc_top1"),
        (lambda m: m.fit(TensorDataset([X, Y + 9]), batch_size=22), "out of range"),
        (lambda m: with_loss(m, lambda a, b: a).fit(DATA, batch_size=2), r"shape \[2, 3\]"),
        (lambda m: m.predict([{"pixels": X[0]}]), r"has the keys \['pixels'\]"),
        (lambda m: dpt.Model(TwoHeads()).predict(DATA), "Say which are inputs"),
        (lambda m: m.summary(), "needs shapes"),
        (lambda m: m.save("run/"), "is a folder"),
        (lambda m: callbacks.EarlyStopping("score"), "fall or rise"),
    ],
)
def test_mistakes_change_no_weight(mistake, message):
    model = prepared(dpt)
    with pytest.raises((TypeError, ValueError, RuntimeError, IndexError), match=message):
        mistake(model)
    assert model.network.weight.tolist() == WEIGHT.tolist()
