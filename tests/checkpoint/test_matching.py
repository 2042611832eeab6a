"""State follows its parameter, in whatever order the layers are built."""

import copy
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import dpt
from dpt import nn, static
from tests.checkpoint import twins
from tests.checkpoint.twins import Trainer, Twins, X, adam, freeze

pytestmark = pytest.mark.filterwarnings("error")


def by_kind(model):
    weights = [x for x in model.parameters() if x.ndim == 2]
    others = [x for x in model.parameters() if x.ndim == 1]
    groups = [{"params": weights}, {"params": others, "weight_decay": 0.0}]
    return {"model": model, "optimizer": adam(groups)}


def a_group_each(model):
    groups = [
        {"params": layer.parameters(), "learning_rate": ord(name[0]) / 100}
        for name, layer in model.named_children()
    ]
    return {"model": model, "optimizer": adam(groups)}


def two_optimizers(model):
    first, second = ([x for x in model.parameters() if x.ndim == n] for n in (1, 2))
    return {"model": model, "first": adam(first), "second": adam(second)}


def several_models(model):
    return {**dict(model.named_children()), "optimizer": adam(model.parameters())}


def in_a_dict(model):
    return {"weights": model.state_dict(), "optimizer": adam(model.parameters())}


def in_lists_in_a_dict(model):
    lists = {name: layer.parameters() for name, layer in model.named_children()}
    return {"weights": {"layers": lists}, "optimizer": adam(model.parameters())}


class Wrapper:
    def __init__(self, model):
        self.state_dict, self.set_state_dict = model.state_dict, model.set_state_dict


def in_a_part_of_the_users(model):
    return {"wrapper": Wrapper(model), "optimizer": adam(model.parameters())}


PARTS = [
    twins.one_optimizer,
    twins.adam_first,
    by_kind,
    a_group_each,
    two_optimizers,
    several_models,
    in_a_dict,
    in_lists_in_a_dict,
    in_a_part_of_the_users,
]


@pytest.mark.parametrize("parts", PARTS)
def test_moments_and_pending_gradients_follow_their_layers(tmp_path, parts):
    first = Trainer(tmp_path, "abc", parts).train(5)
    first.checkpointer.save()
    expected = first.train(3).weights()
    second = Trainer(tmp_path, "bca", parts)
    assert second.checkpointer.restore() and second.train(3).weights() == expected


def test_a_tied_weight_may_come_under_its_other_name(tmp_path):
    first = Trainer(tmp_path, "abc", is_tied=True).train(5)
    first.checkpointer.save()
    expected = first.train(3).weights()
    second = Trainer(tmp_path, "cba", is_tied=True)
    assert second.checkpointer.restore() and second.train(3).weights() == expected


def test_a_dict_may_hold_the_models_weights_for_a_while(tmp_path):
    def parts(model):
        return {**twins.one_optimizer(model), "best": {"weights": None}}

    first = Trainer(tmp_path, "abc", parts).train(5)
    first.parts["best"]["weights"] = first.model.state_dict()
    first.checkpointer.save()
    expected = first.train(3).weights()
    second = Trainer(tmp_path, "bca", parts)
    assert second.checkpointer.restore() and second.train(3).weights() == expected


def test_optimizers_that_have_traded_layers_are_refused(tmp_path):
    def parts(model):
        one, other = (adam(layer.parameters()) for layer in list(model.children())[:2])
        return {"model": model, "one": one, "other": other}

    Trainer(tmp_path, "abc", parts).train(2).checkpointer.save()
    second = Trainer(tmp_path, "bac", parts)
    before = second.weights()
    with pytest.raises(ValueError, match=r"'one' differs. It has state for model\.a\.weight"):
        second.checkpointer.restore()
    assert second.weights() == before


def test_a_list_of_parameters_that_has_grown_is_refused(tmp_path):
    def checkpointer(count):
        weights = [dpt.create_parameter([2], "float32") for _ in range(count)]
        return dpt.Checkpointer(tmp_path, state={"list": weights}, optimizer=adam(weights))

    checkpointer(1).save()
    with pytest.raises(ValueError, match=r"\('list', 1\) is missing"):
        checkpointer(2).restore()


def test_parameters_that_an_optimizer_was_given_later_are_refused(tmp_path):
    def parts(model):
        return {"model": model, "optimizer": adam(model.a.parameters())}

    first = Trainer(tmp_path, parts=parts)
    first.optimizer.minimize(first.model(X).square().mean(), parameters=first.model.b.parameters())
    first.checkpointer.save()
    with pytest.raises(ValueError, match="for 4 parameters, but this optimizer has 2"):
        Trainer(tmp_path, parts=parts).checkpointer.restore()


def test_an_optimizer_that_replaces_the_saved_one_is_noticed_once(tmp_path):
    trainer = Trainer(tmp_path)
    replacement = adam(trainer.model.parameters())
    replacement.minimize(trainer.model(X).square().mean())
    with pytest.warns(RuntimeWarning, match="made after the Checkpointer") as said:
        trainer.checkpointer.save()
    assert said[0].filename == __file__
    trainer.checkpointer.save()


def descend(model, optimizer, steps):
    dpt.seed(2)
    for _ in range(steps):
        optimizer.minimize((model(X) - X).square().mean())
        optimizer.clear_grad()
    return {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.fixture
def saved(tmp_path):
    model = Twins("abc")
    optimizer = adam(model.parameters())
    descend(model, optimizer, 3)
    dpt.save((model.state_dict(), optimizer.state_dict()), tmp_path / "file")
    return *dpt.load(tmp_path / "file"), descend(model, optimizer, 2)


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("build", [lambda x: x, copy.deepcopy], ids=["built", "copied"])
def test_a_plain_state_dict_follows_its_layers(saved, build, weights_first):
    weights, state, expected = saved
    model = build(Twins("cab"))
    wrapped = nn.Sequential(model)
    optimizer = adam(wrapped.parameters())
    pairs = [(model, weights), (optimizer, state)]
    for owner, own in pairs if weights_first else reversed(pairs):
        owner.set_state_dict(own)
    assert descend(model, optimizer, 2) == expected


def renamed(model):
    """The layers under one another's names, with nothing left that knows the old ones."""
    layers = model.b, model.c, model.a, model.norm, model.dropout
    vars(model).clear()
    names = "a", "b", "third", "norm", "dropout"
    return nn.Sequential(*zip(names, layers, strict=True))


def moments(optimizer):
    return [{k: x.tolist() for k, x in e["state"].items()} for e in optimizer["parameters"]]


def test_a_plain_state_dict_follows_weights_that_were_given_to_other_names(saved):
    weights, state, _ = saved
    model = Twins("abc")
    model.set_state_dict(weights)
    optimizer = adam((model := renamed(model)).parameters())
    optimizer.set_state_dict(state)
    before = moments(state)
    assert moments(optimizer.state_dict()) == [*before[2:6], *before[:2], *before[6:]]


def test_a_plain_state_dict_says_when_it_has_only_positions_to_go_by(saved):
    model = renamed(Twins("abc"))
    model.add_sublayer("later", vars(model).pop("a"))
    with pytest.warns(RuntimeWarning, match=r"gives 'b.weight' the state of 'a.weight'") as said:
        adam([*model.b.parameters(), *model.third.parameters(), *model.later.parameters(),
              *model.norm.parameters()]).set_state_dict(saved[1])  # fmt: skip
    assert said[0].filename == __file__


def test_a_plain_state_dict_says_what_is_frozen_otherwise(saved):
    freeze((model := Twins()).b)
    with pytest.warns(RuntimeWarning, match=r"'b.weight' was trained .* is frozen here"):
        adam(model.parameters()).set_state_dict(saved[1])


def static_weights(folder, order, first, last):
    main, startup = static.Program(), static.Program()
    dpt.enable_static()
    with static.program_guard(main, startup), dpt.unique_name.guard():
        x = static.data("x", [-1, 3])
        layers = {n: nn.Linear(3, 3, weight_attr=f"{n}.w", bias_attr=f"{n}.b") for n in order}
        optimizer = dpt.optimizer.Adam(0.05)
        optimizer.minimize((layers["b"](layers["a"](x).tanh()) - x).square().mean())
    executor, compiled = static.Executor(), static.CompiledProgram(main).with_data_parallel()
    with static.scope_guard(static.Scope()):
        checkpointer = dpt.Checkpointer(folder, main=main, optimizer=optimizer)
        executor.run(startup)
        if first:
            with pytest.warns(RuntimeWarning, match="set-aside") if is_main() else nullcontext():
                checkpointer.save()
        assert checkpointer.restore() == bool(first)
        for index in range(first, last):
            executor.run(compiled, {"x": X})
            if index == 2:
                checkpointer.save()
        weights = {name: x.tolist() for name, x in main.state_dict().items() if "." in name}
    dpt.disable_static()
    return weights


def is_main():
    return dpt.distributed.get_rank() == 0


def test_a_static_program_that_is_built_in_another_order(tmp_path):
    assert static_weights(tmp_path, "ab", 0, 6) == static_weights(tmp_path, "ba", 3, 6)


def from_sample(folder, version, order):
    shutil.copytree(Path(__file__).with_name(f"version_{version}") / "twins", folder)
    return Trainer(folder, order, twins.adam_first)


@pytest.fixture
def straight(tmp_path):
    return twins.write_sample(tmp_path / "straight").train(3).weights()


def assert_close(weights, expected):
    """The samples were made on another machine. With batch norm, b's bias gets only noise."""
    for name in expected.keys() - {"b.bias", "norm._mean"}:
        np.testing.assert_allclose(weights[name], expected[name], atol=1e-4, err_msg=name)


def test_version_1_is_matched_through_its_models_order(tmp_path, straight):
    trainer = from_sample(tmp_path / "run", 1, "cab")
    with pytest.warns(RuntimeWarning, match="listed in the saved model's order"):
        assert trainer.checkpointer.restore()
    assert_close(trainer.train(3).weights(), straight)


def test_version_1_goes_by_position_for_a_list_in_an_order_of_its_own(tmp_path, straight):
    def listed(model):
        layers = model.a, model.b, model.c, model.norm
        return {"model": model, "adam": adam([x for each in layers for x in each.parameters()])}

    from_sample(tmp_path / "run", 1, "abc")
    trainer = Trainer(tmp_path / "run", "cab", listed)
    with pytest.warns(RuntimeWarning, match="listed as they are here"):
        assert trainer.checkpointer.restore()
    assert_close(trainer.train(3).weights(), straight)


def test_version_1_shows_that_a_frozen_layer_had_been_trained(tmp_path):
    trainer = from_sample(tmp_path / "run", 1, "abc")
    freeze(trainer.model.a)
    with pytest.warns(RuntimeWarning, match=r"had trained them: model.a.weight; model.a.bias\."):
        trainer.checkpointer.restore()


def test_version_2_resumes(tmp_path, straight):
    trainer = from_sample(tmp_path / "run", 2, "cab")
    freeze(trainer.model.a)
    assert trainer.checkpointer.restore()
    assert_close(trainer.train(3).weights(), straight)
