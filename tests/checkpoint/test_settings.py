"""What a script changes in mid-run comes back, and what is changed in the script stays."""

import contextlib

import pytest

import dpt
from dpt import nn
from tests.checkpoint.twins import Trainer, Twins, X, adam, freeze

pytestmark = pytest.mark.filterwarnings("error")


class Tuned:
    """Fine-tuning: `a` starts frozen, and `change` is called as epoch 1 begins."""

    def __init__(self, folder, order="abc", decorate=lambda f: f, script=lambda run: None):
        self.model = model = Twins(order)
        dpt.seed(1)
        self.inner = dpt.optimizer.lr.ExponentialDecay(0.05, 0.9)
        self.schedule = dpt.optimizer.lr.LinearWarmup(self.inner, 1, 0.01, 0.05)
        self.clip, self.decay = nn.ClipGradByValue(0.1), dpt.regularizer.L2Decay(0.01)
        optimizer = dpt.optimizer.Adam(
            self.schedule, parameters=model.parameters(), weight_decay=self.decay,
            grad_clip=self.clip,
        )  # fmt: skip

        def step(x):
            optimizer.minimize((model(x) - x).square().mean())
            optimizer.clear_grad()

        self.step, self.progress = decorate(step), {"epoch": 0}
        self.loader = dpt.io.DataLoader(dpt.io.TensorDataset([X]), batch_size=6, shuffle=True)
        self.checkpointer = dpt.Checkpointer(
            folder, model=model, optimizer=optimizer, loader=self.loader, progress=self.progress
        )
        freeze(model.a)
        script(self)
        self.checkpointer.restore()

    def train(self, epochs, change=lambda run: None, save=lambda run: run.checkpointer.save()):
        for epoch in range(self.progress["epoch"], epochs):
            if epoch == 1:
                change(self)
            for (x,) in self.loader:
                self.step(x)
            self.schedule.step()
            self.progress["epoch"] = epoch + 1
            save(self)
        return {name: x.tolist() for name, x in self.model.state_dict().items()}


CHANGES = {
    "unfrozen": lambda run: freeze(run.model.a, False),
    "frozen": lambda run: freeze(run.model.b),
    "mode": lambda run: run.model.norm.eval(),
    "whole mode": lambda run: run.model.eval(),
    "rate factor": lambda run: run.model.b.weight.optimize_attr.update(learning_rate=0.1),
    "need_clip": lambda run: setattr(run.model.c.weight, "need_clip", False),
    "dropout": lambda run: setattr(run.model.dropout, "p", 0.5),
    "clip": lambda run: setattr(run.clip, "max", 0.01),
    "decay": lambda run: setattr(run.decay, "coeff", 0.5),
    "schedule": lambda run: setattr(run.inner, "base_lr", 0.2),
}


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return Tuned(tmp_path_factory.mktemp("unused")).train(4)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run_outlasts_two_restarts(tmp_path, capsys, unchanged, name):
    straight = Tuned(tmp_path / "straight").train(4, CHANGES[name])
    Tuned(tmp_path).train(2, CHANGES[name])
    Tuned(tmp_path, "cba").train(3)
    assert Tuned(tmp_path).train(4) == straight != unchanged
    assert capsys.readouterr().err.count("dpt: restored what the saved run had changed") == 2


@pytest.mark.parametrize("name", ["unfrozen", "frozen", "mode", "rate factor", "schedule"])
def test_a_change_to_the_script_stays_and_is_told_once(tmp_path, name):
    def at_epoch_2(run):
        if run.progress["epoch"] == 2:
            CHANGES[name](run)

    straight = Tuned(tmp_path / "straight").train(4, save=at_epoch_2)
    Tuned(tmp_path).train(2)
    with pytest.warns(RuntimeWarning, match="differ from the checkpoint's, and stay") as said:
        run = Tuned(tmp_path, script=CHANGES[name])
    assert [x.filename for x in said] == [__file__]
    run.train(3)
    assert Tuned(tmp_path, script=CHANGES[name]).train(4) == straight


def test_the_modes_of_validation_are_not_restored(tmp_path):
    def validate_and_save(run):
        run.model.eval()
        run.checkpointer.save()
        run.model.train()
        run.model.norm.training = run.progress["epoch"] < 2

    straight = Tuned(tmp_path / "straight").train(4, CHANGES["mode"], validate_and_save)
    Tuned(tmp_path).train(2, CHANGES["mode"], validate_and_save)
    assert Tuned(tmp_path).train(4, save=validate_and_save) == straight


def test_set_up_code_after_restore_that_undoes_a_change_is_told(tmp_path):
    Tuned(tmp_path).train(2, CHANGES["mode"])
    run = Tuned(tmp_path)
    run.model.train()
    with pytest.warns(RuntimeWarning, match="has changed training of model.norm") as said:
        run.train(4)
    assert [x.filename for x in said] == [__file__]


@pytest.mark.parametrize("batches_before", [0, 2])
def test_a_layer_that_is_frozen_only_after_restore_is_told(tmp_path, batches_before):
    Trainer(tmp_path).train(2).checkpointer.save()
    second = Trainer(tmp_path)
    second.checkpointer.restore()
    freeze(second.train(batches_before).model.a)
    told = pytest.warns(RuntimeWarning, match="has changed stop_gradient of model.a.weight")
    with contextlib.nullcontext() if batches_before else told:
        second.train(2).checkpointer.save()


def test_a_script_that_evaluates_stays_in_its_mode(tmp_path):
    Tuned(tmp_path).train(2)
    model = Tuned(tmp_path, script=lambda run: run.model.eval()).model
    assert not any(layer.training for layer in model.sublayers(include_self=True))


def test_a_mode_that_no_loop_has_shown_to_be_for_training_is_only_told(tmp_path):
    first = Trainer(tmp_path).train(2)
    first.model.norm.eval()
    first.checkpointer.save()
    second = Trainer(tmp_path)
    with pytest.warns(RuntimeWarning, match="training of model.norm was False and is True"):
        second.checkpointer.restore()
    assert second.model.norm.training


def test_going_back_in_mid_run_keeps_the_scripts_settings(tmp_path):
    trainer = Trainer(tmp_path)
    freeze(trainer.model.a)
    trainer.train(2).checkpointer.save()
    freeze(trainer.model.a, False)
    with pytest.warns(RuntimeWarning, match="stop_gradient of model.a.weight was True and is Fal"):
        trainer.checkpointer.restore()
    assert trainer.model.a.weight.trainable


def test_what_cannot_be_restored_is_told(tmp_path):
    def parts(model):
        model.temperature, model.depth = 1.0, len(list(tmp_path.iterdir()))
        return {"model": model, "optimizer": adam(model.parameters())}

    first = Trainer(tmp_path, parts=parts)
    first.model.temperature, first.model.a.bias.regularizer = 0.5, dpt.regularizer.L1Decay(0.1)
    first.checkpointer.save()
    message = (
        "stay: regularizer of model.a.bias was L1Decay and is None; "
        r"temperature of model was 0.5 and is 1.0\."
    )
    with pytest.warns(RuntimeWarning, match=message):
        Trainer(tmp_path, parts=parts).checkpointer.restore()


def test_a_parameter_that_is_in_another_group_now_is_told(tmp_path):
    def parts(model):
        first, *rest = model.parameters()
        groups = [{"params": [first], "learning_rate": 0.1}, {"params": rest}]
        return {"model": model, "optimizer": adam(groups)}

    Trainer(tmp_path, "abc", parts).train(2).checkpointer.save()
    with pytest.warns(RuntimeWarning, match="learning_rate of model.a.weight was 0.1 and is 1"):
        Trainer(tmp_path, "bac", parts).checkpointer.restore()
