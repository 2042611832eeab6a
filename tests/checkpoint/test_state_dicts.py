import numpy as np
import pytest

import dpt
from dpt import nn, optimizer, static

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
KINDS = [optimizer.SGD, optimizer.Momentum, optimizer.Adagrad, optimizer.Adam, optimizer.AdamW]


@pytest.fixture
def through_a_file(tmp_path):
    def save_and_load(state):
        dpt.save(state, tmp_path / "state")
        return dpt.load(tmp_path / "state")

    return save_and_load


def trainer(kind, decorate=lambda f: f, rate=0.1, width=2):
    model = nn.Linear(3, width)
    updater = kind(rate, parameters=model.parameters())

    @decorate
    def step():
        loss = model(X).square().mean()
        loss.backward()
        updater.step()
        updater.clear_grad()
        return loss

    return model, updater, lambda count: [float(step()) for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_optimizer_with_other_names_goes_on_alike(kind, through_a_file):
    model, updater, steps = trainer(kind)
    updater.set_lr(0.05)
    steps(3)
    weights, state = through_a_file(model.state_dict()), updater.state_dict()
    expected = steps(3)  # which must not change the state that was taken
    model, updater, steps = trainer(kind)
    model.set_state_dict(weights)
    updater.set_state_dict(through_a_file(state))
    assert steps(3) == expected


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_traced_step_sees_the_restored_state(earlier, through_a_file):
    model, updater, steps = trainer(optimizer.Adam, dpt.data_parallel)
    steps(earlier)
    weights, state = through_a_file((model.state_dict(), updater.state_dict()))
    expected = steps(4)
    model.set_state_dict(weights)
    updater.set_state_dict(state)
    assert steps(4) == expected


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"kind": optimizer.Momentum}, "of Momentum, not of Adam"),
        ({"width": 4}, r"float32\[3, 4\] for parameter 0"),
        ({"rate": optimizer.lr.StepDecay(0.5, 1)}, "has a schedule"),
    ],
)
def test_another_optimizers_state_changes_nothing(other, message):
    _, stranger, steps = trainer(**{"kind": optimizer.Adam, "rate": 0.5, **other})
    steps(1)
    _, updater, _ = trainer(optimizer.Adam)
    before = updater.state_dict()
    with pytest.raises(ValueError, match=message):
        updater.set_state_dict(stranger.state_dict())
    assert updater.state_dict() == before


def tied():
    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def test_a_tie_survives_save_and_load(through_a_file):
    first, second = tied(), tied()
    state = through_a_file(first.state_dict())
    assert state["0.weight"] is state["1.weight"]
    second.set_state_dict(state)
    assert second[1].weight is second[0].weight
    assert second[1].weight.tolist() == first[0].weight.tolist()
    del state["1.weight"]
    assert second.set_state_dict(state) == ([], [])
    with pytest.raises(ValueError, match="are one tensor"):
        second.set_state_dict({**state, "1.weight": np.zeros((3, 3))})
    assert second[1].weight.tolist() == first[0].weight.tolist()


def test_a_programs_state_moves_between_scopes(through_a_file):
    dpt.enable_static()
    loss = static.nn.fc(static.data("x", [-1, 3]), 2).square().mean()
    optimizer.Momentum(0.1).minimize(loss)
    program, executor, other = static.default_main_program(), static.Executor(), static.Scope()
    executor.run(static.default_startup_program())
    executor.run(feed={"x": X})
    assert set(program.state_dict("param")) == {x.name for x in program.all_parameters()}
    assert {*program.state_dict("param"), *program.state_dict("opt")} == set(program.state_dict())
    assert program.set_state_dict(through_a_file(program.state_dict()), other) == ([], [])
    here, there = (
        [float(executor.run(None, {"x": X}, [loss], scope=scope)[0]) for _ in range(3)]
        for scope in (None, other)
    )
    assert here == there


class Shuffler:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(10).reshape(5, 2))


class SavedShuffler(Shuffler):
    def state_dict(self):
        return self.generator.bit_generator.state

    def set_state_dict(self, state):
        self.generator.bit_generator.state = state


def loader_of(sampler=None, samples=10, batch_size=2):
    dpt.seed(3)
    options = {"batch_sampler": sampler()} if sampler else {"batch_size": batch_size, "shuffle": 1}
    return dpt.io.DataLoader(dpt.io.TensorDataset([np.arange(samples)]), **options)


@pytest.mark.parametrize("sampler", [None, SavedShuffler])
def test_a_loader_goes_on_from_any_batch(sampler, through_a_file):
    loader, batches, states = loader_of(sampler), [], []
    for epoch in range(3):
        states.append((epoch, len(batches), loader.state_dict()))
        for (ids,) in loader:
            batches.append(ids.tolist())
            states.append((epoch, len(batches), loader.state_dict()))
    for epoch, done, state in through_a_file(states):
        loader = loader_of(sampler)
        loader.set_state_dict(state)
        assert [ids.tolist() for _ in range(epoch, 3) for (ids,) in loader] == batches[done:]


def test_a_loader_says_when_it_cannot_go_on_alike():
    loader = loader_of(Shuffler)
    state = [loader.state_dict() for _ in range(2) for _ in loader][7]
    loader = loader_of(Shuffler)
    loader.set_state_dict(state)
    with pytest.warns(RuntimeWarning, match="may repeat or skip samples"):
        assert len([*loader]) == 2
    loader = loader_of()
    state = next(loader.state_dict() for _ in loader)
    for other in (loader_of(samples=12), loader_of(batch_size=3)):
        with pytest.raises(ValueError, match="10 samples with batch_size=2"):
            other.set_state_dict(state)
        other.set_state_dict(loader.state_dict())  # between epochs, either may change
