import functools
import gc
import shutil
import signal
import struct
import sys
import types
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import dpt
from dpt.callbacks import ModelCheckpoint, TensorBoard
from tests import jobs
from tests.hapi import training
from tests.hapi.cases import dataset, prepared
from tests.hapi.training import at, terminate, train

pytestmark = pytest.mark.filterwarnings("error")


@functools.cache
def unbroken(shares_loader=False):
    entries, weights = train(None, shares_loader=shares_loader)
    assert [entry[:2] for entry in entries] == [[x, n] for n in range(3) for x in ("train", "eval")]
    return entries, weights


@pytest.mark.parametrize(
    ("event", "count", "shares_loader"),
    [
        ("on_train_batch_end", 4, False),  # with gradients pending
        ("on_train_batch_end", 6, False),  # the epoch's last
        ("on_eval_batch_end", 3, False),
        ("on_eval_batch_end", 6, False),  # the last before it stops early
        ("on_eval_batch_end", 2, True),
    ],
)
def test_after_sigterm_it_ends_as_an_unbroken_run(tmp_path, event, count, shares_loader):
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, at(event, count, terminate), shares_loader=shares_loader)
    assert train(tmp_path, shares_loader=shares_loader) == unbroken(shares_loader)


def test_the_folder_is_free_for_another_job_once_fit_ends(tmp_path):
    gc.disable()  # an idle process collects nothing
    try:
        train(tmp_path)
        assert list(tmp_path.glob("checkpoint-*")) and not list(tmp_path.glob(".lock*"))
    finally:
        gc.enable()


def scalars_in(folder):
    """As TensorBoard reads them: a new session drops what there is from its step on."""
    scalars = []
    for path in sorted(folder.iterdir()):
        records = path.read_bytes()
        while records:
            end = 12 + struct.unpack_from("<Q", records)[0]
            event, records = Event.FromString(records[12:end]), records[end + 4 :]
            if event.HasField("session_log"):
                scalars = [scalar for scalar in scalars if scalar[1] < event.step]
            scalars += [(x.tag, event.step, x.simple_value) for x in event.summary.value]
    return scalars


def test_after_a_crash_it_goes_on_from_its_last_checkpoint_and_so_do_its_logs(tmp_path, capsys):
    board, crash = TensorBoard(tmp_path / "logs"), at("on_train_batch_begin", 6, sys.exit)
    with pytest.raises(SystemExit):
        train(None, ModelCheckpoint(5, tmp_path, save_steps=4), board, crash)
    board.on_train_end({})  # as at the process's exit
    assert train(tmp_path, TensorBoard(tmp_path / "logs")) == unbroken()
    assert "in epoch 2, after 4 batches" in capsys.readouterr().err
    scalars = scalars_in(tmp_path / "logs")
    assert [step for tag, step, _ in scalars if tag == "train/loss"] == list(range(1, 10))
    for group, tag in ("train", "epoch/acc"), ("eval", "eval/acc"):
        logged = [logs["acc"] for kind, _, logs in unbroken()[0] if kind == group]
        assert [x for name, _, x in scalars if name == tag] == pytest.approx(logged)

    with pytest.warns(UserWarning, match="stopped early after 3 epochs") as caught:
        assert train(tmp_path) == unbroken()
    assert caught[0].filename == training.__file__
    names = {path.stem for path in tmp_path.glob("*.pdparams")}
    assert names == {"0", "1", "2", "best_model", "final"}
    best, first = ((tmp_path / f"{x}.pdparams") for x in ("best_model", "0"))
    assert dpt.load(best)["head.weight"].tolist() == dpt.load(first)["head.weight"].tolist()


def test_a_finished_run_goes_on_to_more_epochs(tmp_path):
    def weights(folder, *counts):
        for epochs in counts:
            dpt.seed(0)
            model = prepared(dpt, dpt.optimizer.lr.ExponentialDecay(0.1, 0.9))
            model.fit(dataset(dpt), None, 11, epochs, save_dir=folder, verbose=0)
        return model.network.weight.tolist()

    assert weights(tmp_path, 1, 3) == weights(None, 3)


def test_signals_have_their_usual_effect_after_it(tmp_path):
    def fit(folder, *extra):
        model = prepared(dpt, 0.1)
        model.fit(dataset(dpt), None, 11, save_dir=tmp_path / folder, verbose=0, callbacks=extra)

    fit("whole")
    with pytest.raises(ZeroDivisionError):
        fit("failed", at("on_epoch_end", 1, lambda: 1 / 0))
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    with pytest.raises(SystemExit, match="143"):
        fit("late", at("on_train_end", 1, terminate))
    assert (tmp_path / "late/final.pdparams").exists()


def test_totals_that_cannot_be_saved_are_warned_of_and_outlast_an_evaluation(tmp_path):
    class Rows(dpt.metric.Recall):
        def reset(self):
            self.tally = types.SimpleNamespace(rows=0)

        def update(self, outputs, labels):
            self.tally.rows += len(labels)

        def accumulate(self):
            return self.tally.rows

    model, data, counts = prepared(dpt, 0.1), dataset(dpt), []
    model.prepare(model.optimizer, lambda outputs, labels: outputs.mean(), rows := Rows())
    extras = [
        at("on_train_batch_end", 1, lambda: model.evaluate(data, 11, verbose=0)),
        at("on_epoch_end", 1, lambda: counts.append(rows.accumulate())),
        ModelCheckpoint(save_dir=tmp_path, save_steps=1),
    ]
    with pytest.warns(UserWarning, match=r"cannot hold \['tally'\]"):
        model.fit(data, None, 11, verbose=0, callbacks=extras)
    assert counts == [len(data)]


def test_the_first_format_still_resumes(tmp_path, monkeypatch):
    # In the run that was saved, an index had the same noise each time that it came.
    monkeypatch.setattr("dpt.io.position.with_repeats", lambda draws, length: draws)
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    for resumed, whole in zip(train(tmp_path)[0], train(None)[0], strict=True):
        assert resumed[2]["loss"] == pytest.approx(whole[2]["loss"], rel=1e-4)


@pytest.mark.slow
def test_one_rank_gets_sigterm_and_other_workers_resume_to_the_same_bits(tmp_path):
    def run(folder, count, workers, way):
        program = [training.__file__, tmp_path / folder, "on_train_batch_end", count]
        return jobs.run(program, workers, way, {"DPT_BITWISE_SHARDS": "3"}, check=not count)

    assert run("broken", 3, 2, "shm").returncode == 143
    resumed = run("broken", 0, 3, "shm")
    assert "resuming" in resumed.stderr and "Warning" not in resumed.stderr
    assert resumed.stdout == run("whole", 0, 1, "cpu_num").stdout
